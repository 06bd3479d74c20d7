"""A model's chat templates: finding them, running them safely, and checking that they write all of a chat."""

import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fedjax_ssp.data.sources.text.chat_layouts import Chat
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs import hub

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_MAX_REPEATED = 10**6
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")
_TAG = re.compile(r"(<[^<>\s]+>)")
# A mark is made of digits, which survive a template's escaping and changes of case.
_MARK_START = "90817263544536"
_MARK = re.compile(_MARK_START + r"\d{8}")


def templates_of(model: str, names: Sequence[str], key: str) -> dict[str, str]:
    """Return the source of each of the named templates that the model has. It must have `default`."""
    saved = hub.read_settings(hub.optional_file(model, "tokenizer_config.json", key)).get("chat_template")
    with as_input_error(f"{key}: the chat template of {model} is damaged"):
        paths = {name: hub.optional_file(model, TEMPLATE_FILES[name], key) for name in names}
        found: dict[str, Any] = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path}
        if not found and isinstance(saved, list):
            found = {template["name"]: template["template"] for template in saved}
        elif not found:
            found = saved if isinstance(saved, dict) else {"default": saved}
    if not isinstance(found.get("default"), str):
        raise InputError(f"{key}: {model} has no chat template. For chats, name an instruction-tuned model.")
    return {name: found[name] for name in names if isinstance(found.get(name), str)}


class _Generation(Extension):
    """Accepts the `generation` tag, with which some templates mark the answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also limits the memory that a template can ask for, since a template is code from a file."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(value) if isinstance(value, int | float) else len(value) for value in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > _MAX_REPEATED:
            raise jinja2.exceptions.SecurityError(f"it may take no power, and no product over {_MAX_REPEATED:,}")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """A template in Jinja's sandbox. It is given no clock, or the tokens of a chat would change from day to day."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
        self._template = sandbox.from_string(source, special_tokens | {"raise_exception": _refuse})

    def render(self, chat: Chat, as_prompt: bool = False) -> str:
        """Return the chat as text. A prompt ends with the opening of the next answer."""
        return self._template.render(messages=chat.messages, tools=chat.tools, add_generation_prompt=as_prompt)

    def require_whole(self, chat: Chat) -> None:
        """Raise ValueError if the template leaves out any text, tool call or tool of the chat.

        Searching the output for each text would miss a text that the template escapes, and would find a short one
        by chance. So a copy of the chat is rendered, with a unique mark in each text.
        """
        marks = _Marks()
        written = set(_MARK.findall(self.render(marks.in_chat(chat))))
        for mark, place in marks.places.items():
            if mark not in written:
                raise ValueError(f"the model's chat template leaves out {place}. Rewrite that, or change the template")


class _Marks:
    """Makes a copy of a chat with marks in it, and remembers where each mark is."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}

    def in_chat(self, chat: Chat) -> Chat:
        messages = []
        for number, given in enumerate(chat.messages, 1):
            message, where = dict(given), f"message {number} ({given['role']})"
            for field in _TEXT_FIELDS:
                if isinstance(message.get(field), str):
                    message[field] = self._in_text(message[field], f"text in the {field} of {where}")
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    self._in_function(call, f"a tool call of {where}, or its name or an argument") for call in calls
                ]
            messages.append(message)
        return Chat(messages, chat.tools and [self._in_function(tool, "the chat's tools") for tool in chat.tools])

    def _new(self, place: str) -> str:
        mark = f"{_MARK_START}{len(self.places):08}"
        self.places[mark] = place
        return mark

    def _in_text(self, text: str, place: str) -> str:
        """Mark the end of each stretch between tags, since templates cut a text at tags such as </think>."""
        pieces = _TAG.split(text)
        for index in range(0, len(pieces), 2):
            if words := pieces[index].rstrip():
                pieces[index] = words + self._new(place) + pieces[index][len(words) :]
        return "".join(pieces)

    def _in_function(self, entry: dict[str, Any], place: str) -> dict[str, Any]:
        """Mark the name of a tool or a tool call, and the names of a call's arguments."""
        if isinstance(entry.get("function"), dict):
            return entry | {"function": self._in_function(entry["function"], place)}
        marked = entry | {"name": f"{entry.get('name', '')}{self._new(place)}"}
        if isinstance(entry.get("arguments"), dict):
            marked["arguments"] = {name + self._new(place): value for name, value in entry["arguments"].items()}
        return marked
