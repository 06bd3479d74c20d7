"""Turns chats into tokens by a model's own template, with labels for the answers alone."""

import os
from collections.abc import Iterator

import numpy as np

from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.data.sources.text.chat_layouts import Chat, Message
from fedjax_ssp.data.sources.text.chat_templates import TEMPLATE_FILES, ChatTemplate, templates_of
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.errors import as_input_error

_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")
# Tokens at the end of a prompt that the chat itself need not have, as a cue to think.
_CUE_TOKENS = 8


class ChatFormat:
    """A tokenizer with its model's chat templates."""

    TEMPLATES: tuple[str, ...] = tuple(TEMPLATE_FILES)

    def __init__(self, tokenizer: HubTokenizer) -> None:
        self._tokenizer = tokenizer
        special = {role: text for role in _SPECIAL if (text := tokenizer.special(role))}
        probe = Chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes."}])
        with as_input_error(f"{tokenizer.key}: the chat template of {tokenizer.name} cannot be used"):
            sources = templates_of(tokenizer.name, self.TEMPLATES, tokenizer.key)
            self._templates = {name: ChatTemplate(source, special) for name, source in sources.items()}
            after = tokenizer.encode([self._templates["default"].render(probe).rpartition("Yes.")[2]], False)[0]
        # The special token that the template puts after an answer, if it puts one.
        self._end_of_answer = next((token for token in after if token in tokenizer.added_tokens), None)

    @property
    def ends(self) -> list[int]:
        """The tokens at which an answer ends."""
        if self._end_of_answer is None or self._end_of_answer in self._tokenizer.ends:
            return self._tokenizer.ends
        return [*self._tokenizer.ends, self._end_of_answer]

    def prompt(self, messages: list[Message]) -> list[int]:
        """Return the tokens after which the model writes its answer to the messages."""
        chat = Chat(messages)
        self._check(chat, answers=[])
        return self._tokens(chat, as_prompt=True)

    def example(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        """Return the chat's tokens, and their labels: the same tokens where they belong to an answer or end one."""
        answers = [
            turn
            for turn, message in enumerate(chat.messages)
            if turn > 0 and message["role"] == "assistant" and message.get("weight", 1)  # a greeting answers nothing
        ]
        if not answers:
            raise ValueError("the assistant answers nothing, or only with a weight of 0, so there is nothing to learn")
        self._check(chat, answers)
        whole = self._tokens(chat)
        labels = np.full(len(whole), IGNORED, np.int32)
        for start, end in self._spans(chat, answers, whole):
            labels[start:end] = whole[start:end]
        return np.array(whole, np.int32), labels

    def _template_for(self, chat: Chat) -> ChatTemplate:
        return self._templates["tool_use" if chat.tools and "tool_use" in self._templates else "default"]

    def _tokens(self, chat: Chat, as_prompt: bool = False) -> list[int]:
        return self._tokenizer.encode([self._template_for(chat).render(chat, as_prompt)], as_whole=False)[0]

    def _answer_ends(self) -> set[int | None]:
        """Return the tokens that may end an answer in training. Llama 3 ends a tool call with one of its own."""
        return {*self.ends}

    def _check(self, chat: Chat, answers: list[int]) -> None:
        """Raise ValueError if the template leaves out a part of the chat, or an answer goes on after an end token."""
        self._template_for(chat).require_whole(chat)
        for end in map(self._tokenizer.compiled.id_to_token, self.ends):
            for turn in answers:
                if end and end in chat.messages[turn]["content"].rstrip().removesuffix(end):
                    raise ValueError(f"message {turn + 1} goes on after {end}, which ends an answer")

    def _spans(self, chat: Chat, answers: list[int], whole: list[int]) -> Iterator[tuple[int, int]]:
        """Yield where each answer starts and ends among the chat's tokens.

        An answer starts where the prompt for it ends. Rendering all the turns before each answer would take
        quadratic time, so only the chat's opening and the turns since the previous answer are rendered. All the
        turns are rendered only if those tokens are not the chat's own, as under a template that numbers its turns.
        """
        opening = chat.messages[: answers[0]]
        first_prompt = self._tokens(chat._replace(messages=opening), as_prompt=True)
        first_start = _shared_length(first_prompt, whole)

        def after(start: int, turns: slice, as_prompt: bool) -> int:
            """Return where the turns end, given that the first of them is an answer that begins at `start`."""
            tokens = self._tokens(chat._replace(messages=opening + chat.messages[turns]), as_prompt)[first_start:]
            cue = len(first_prompt) - first_start if as_prompt else 0
            length = _shared_length(tokens, whole[start : start + len(tokens)])
            if length > 0 and length == len(tokens) - cue:
                return start + length
            tokens = self._tokens(chat._replace(messages=chat.messages[: turns.stop]), as_prompt)
            return _start_after(tokens, whole) if as_prompt else _shared_length(tokens, whole)

        ends = self._answer_ends()
        start = _start_after(first_prompt, whole)
        for number, turn in enumerate(answers):
            if number > 0:
                start = after(start, slice(answers[number - 1], turn), as_prompt=True)
            end = None
            if self._end_of_answer is not None:
                end = next((place + 1 for place in range(start, len(whole)) if whole[place] in ends), None)
            yield start, end or after(start, slice(turn, turn + 1), as_prompt=False)


def _start_after(prompt: list[int], whole: list[int]) -> int:
    """Return where the answer to the prompt starts among the tokens of the whole chat."""
    start = _shared_length(prompt, whole)
    if start < len(prompt) - _CUE_TOKENS:
        raise ValueError("the template rewrites earlier turns. Make each answer a chat of its own")
    return start


def _shared_length(tokens: list[int], others: list[int]) -> int:
    return len(os.path.commonprefix([tokens, others]))  # noqa: RUF071
