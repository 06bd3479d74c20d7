"""Tokenises text and chats as releases up to format 3 did, where they differed from Hugging Face Transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_ssp.data.sources.text.chat_layouts import Chat, message_list
from fedjax_ssp.data.sources.text.chats import ChatFormat
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.inputs import hub


class Format3Tokenizer(HubTokenizer):
    """Uses `tokenizer.json` as it was saved, and adds the special tokens even to a text that has them."""

    _PIECE_CONTEXT = ""

    def _prepend_scheme(self) -> None:
        return None

    def encode(self, texts: Sequence[str], as_whole: bool) -> list[list[int]]:
        return self._encoded(texts, as_whole)

    def _missing_start_and_end(self, document: str) -> tuple[list[int], list[int]]:
        return self._around[0], self.ends[:1]

    def cell_ends(self) -> list[int]:
        settings = hub.model_config(self.name)
        end = settings.get("eos_token_id")
        return [end] if isinstance(end, int) and 0 <= end < settings["vocab_size"] else []


class Format3ChatFormat(ChatFormat):
    """Knows one template and one token that ends an answer, and checks no chat."""

    TEMPLATES = ("default",)

    def _answer_ends(self) -> set[int | None]:
        return {self._end_of_answer}

    def _check(self, chat: Chat, answers: list[int]) -> None:
        pass


def read_chat(fields: Mapping[str, Any], name: str) -> Chat:
    """Return the chat in a line's fields. Every answer is learnt, and a system field is ignored."""
    messages = []
    for message in message_list(fields[name]):
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(str(part.get("text")) for part in content)
        messages.append({**message, "content": content, "weight": 1})
    return Chat(messages, fields.get("tools"))


def model_config(model: str) -> dict[str, Any]:
    """Return a model's `config.json`, in which `rope_parameters` wins over `rope_scaling`."""
    settings = hub.model_config(model)
    if settings.get("rope_parameters"):
        settings.pop("rope_scaling", None)
    return settings
