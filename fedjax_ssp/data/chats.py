"""Chats as a model's own template writes them, with labels for the answers alone."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fedjax_ssp import hub
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.data.tokenizer import HubTokenizer
from fedjax_ssp.errors import InputError, blaming

Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")
_MAX_REPEATED = 10**6
# Tokens at the end of a prompt that the chat itself need not have, as a cue to think.
_CUE_TOKENS = 8


def template_of(model: str, key: str = "model.pretrained") -> str:
    found = hub.read_settings(hub.optional_file(model, "tokenizer_config.json")).get("chat_template")
    with blaming(f"{key}: the chat template of {model} is damaged"):
        if path := hub.optional_file(model, "chat_template.jinja"):
            found = path.read_text(encoding="utf-8")
        if isinstance(found, list):
            found = {one["name"]: one["template"] for one in found}["default"]
    if not isinstance(found, str):
        raise InputError(f"{key}: {model} has no chat template. For chats, name an instruction-tuned model.")
    return found


def checked_messages(messages: Any) -> list[Message]:
    """Raise ValueError, with the cause, unless they are a chat. A content that comes in parts of text is joined."""
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(one, Mapping) for one in messages):
        raise ValueError("messages must be a list of objects, each with a role and a content")
    checked = []
    for number, message in enumerate(messages, 1):
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            raise ValueError(f"message {number} has the role {str(role)[:40]!r}, not one of {', '.join(_ROLES)}")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(content, str) and not message.get("tool_calls"):
            raise ValueError(f"message {number} has no text as its content")
        checked.append({**message, "content": content or ""})
    return checked


class _Generation(Extension):
    """Some templates mark the answers with this tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template is code from a file."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(one) if isinstance(one, int | float) else len(one) for one in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > _MAX_REPEATED:
            raise jinja2.exceptions.SecurityError(f"it may take no power, and no product over {_MAX_REPEATED:,}")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


class ChatFormat:
    def __init__(self, tokenizer: HubTokenizer) -> None:
        self._tokenizer = tokenizer
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
        special = {role: text for role in _SPECIAL if (text := tokenizer.special(role))}
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes."}]
        with blaming(f"{tokenizer.key}: the chat template of {tokenizer.name} cannot be used"):
            # It is given no clock, or the tokens of a chat would change from day to day.
            source = template_of(tokenizer.name, tokenizer.key)
            self._template = sandbox.from_string(source, special | {"raise_exception": _refuse})
            after = tokenizer.encode([self._text(probe, False).rpartition("Yes.")[2]], as_whole=False)[0]
        added = tokenizer.compiled.get_added_tokens_decoder()
        self.end_of_answer = next((token for token in after if token in added), None)

    def _text(self, messages: Sequence[Message], prompts: bool, tools: Any = None) -> str:
        return self._template.render(messages=messages, add_generation_prompt=prompts, tools=tools)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._tokenizer.encode([self._text(messages, True)], as_whole=False)[0]

    def example(self, messages: Sequence[Message], tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The chat's tokens, and the same where they belong to an answer or end one. A greeting is no answer."""
        answers = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
        if not answers:
            raise ValueError("the assistant answers nothing, so there is nothing to learn")
        texts = [self._text(messages, False, tools), *(self._text(messages[:at], True, tools) for at in answers)]
        whole, *prompts = self._tokenizer.encode(texts, as_whole=False)
        labels = np.full(len(whole), IGNORED, np.int32)
        for at, prompt in zip(answers, prompts, strict=True):
            if (start := _shared_length(prompt, whole)) < len(prompt) - _CUE_TOKENS:
                raise ValueError("the template rewrites earlier turns. Make each answer a chat of its own")
            if self.end_of_answer in whole[start:]:
                end = whole.index(self.end_of_answer, start) + 1
            else:
                so_far = self._text(messages[: at + 1], False, tools)
                end = _shared_length(self._tokenizer.encode([so_far], as_whole=False)[0], whole)
            labels[start:end] = whole[start:end]
        return np.array(whole, np.int32), labels


def _shared_length(tokens: list[int], others: list[int]) -> int:
    return len(os.path.commonprefix([tokens, others]))  # noqa: RUF071
