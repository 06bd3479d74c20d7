"""Chooses between today's way to read text and that of earlier releases."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.text.chat_layouts import Chat, read_chat
from fedjax_ssp.data.sources.text.chats import ChatFormat
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.inputs import hub
from fedjax_ssp.legacy import text as legacy

ChatReader = Callable[[Mapping[str, Any], str], Chat]


class TextConventions(NamedTuple):
    tokenizer: type[HubTokenizer]
    chat_format: type[ChatFormat]
    read_chat: ChatReader
    model_config: Callable[[str], dict[str, Any]]


def text_conventions(rules: Rules) -> TextConventions:
    """Return the conventions under which a model with these rules was trained."""
    if rules.follows_transformers:
        return TextConventions(HubTokenizer, ChatFormat, read_chat, hub.model_config)
    return TextConventions(legacy.Format3Tokenizer, legacy.Format3ChatFormat, legacy.read_chat, legacy.model_config)
