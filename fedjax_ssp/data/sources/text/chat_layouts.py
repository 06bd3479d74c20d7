"""Reads a chat from the layouts in which chats are published: messages, ShareGPT, and prompt and completion."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
# Fields by which other trainers change what a chat means. Each is refused with this advice.
_UNREAD_IN_LINE = {
    **dict.fromkeys(("image", "images", "audios", "videos"), "only text can be trained on"),
    **dict.fromkeys(("chosen", "rejected"), "preferences cannot be trained on"),
    "history": "write those turns as messages",
    "documents": "write them into a message",
    "functions": "write them as tools",
    "chat_template_kwargs": "set them in the template itself",
}
_UNREAD_IN_MESSAGE = {
    **dict.fromkeys(("train", "training", "loss", "loss_mask", "masked"), "write a weight of 0 or 1"),
    "function_call": "write it as tool_calls",
}


class Chat(NamedTuple):
    messages: list[Message]  # an answer with a weight of 0 is read but not learnt
    tools: Any = None


def read_chat(fields: Mapping[str, Any], name: str) -> Chat:
    """Return the chat in a line's fields, whose messages or prompt are under `name`. Raise ValueError if it is none."""
    for field, advice in _UNREAD_IN_LINE.items():
        if fields.get(field):
            raise ValueError(f"its field {field} would be ignored: {advice}")
    if fields.get("weight", 1) != 1:
        raise ValueError("its field weight would be ignored: only a message has one, of 0 or 1")
    messages = _prompt_and_completion(fields) if name == "prompt" else checked_messages(fields[name])
    if system := fields.get("system"):
        opening = {"role": "system", "content": _text(system, "its system field")}
        if messages[0]["role"] != "system":
            messages.insert(0, opening)
        elif messages[0]["content"] != opening["content"]:
            raise ValueError("has a system field and a different system message. Keep one")
    tools = _parsed(fields.get("tools") or [], "its tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("its tools must be a list of objects")
    return Chat(messages, tools or None)


def checked_messages(messages: Any) -> list[Message]:
    """Return the messages, each with a role and text as its content. Raise ValueError if they are no chat."""
    return [_checked(message, f"message {number}") for number, message in enumerate(message_list(messages), 1)]


def message_list(messages: Any) -> list[Mapping[str, Any]]:
    """Return the messages as a list. Raise ValueError unless each is an object."""
    if (
        not isinstance(messages, list | tuple)
        or not messages
        or not all(isinstance(item, Mapping) for item in messages)
    ):
        raise ValueError("messages must be a list of objects, each with a role and a content")
    return list(messages)


def _prompt_and_completion(fields: Mapping[str, Any]) -> list[Message]:
    """Return the messages of a line with a prompt and a completion. Only the completion is learnt."""
    if "completion" not in fields:
        raise ValueError("has a prompt but no completion")
    if fields.get("label") is False:
        raise ValueError("its label is false, but the completion would be learnt as a good one")
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    messages = checked_messages([*message_list(prompt), *message_list(completion)])
    for message in messages[: len(prompt)]:
        message["weight"] = 0
    return messages


def _checked(given: Mapping[str, Any], where: str) -> Message:
    # Files that were written from a table have every field in every message, as null.
    message = {field: value for field, value in given.items() if value is not None}
    if "from" in message and "role" not in message:
        message = _from_sharegpt(message, where)
    if message.get("role") not in _ROLES:
        raise ValueError(f"{where} has the role {str(message.get('role'))[:40]!r}, not one of {', '.join(_ROLES)}")
    for field, advice in _UNREAD_IN_MESSAGE.items():
        if field in message:
            raise ValueError(f"the field {field} of {where} would be ignored: {advice}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"the weight of {where} must be 0 or 1")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(calls, where)
        message.setdefault("content", "")
    return message | {"content": _text(message.get("content"), where)}


def _from_sharegpt(message: Message, where: str) -> Message:
    speaker, value = str(message.pop("from")), message.pop("value", None)
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return message | {"content": value}
    calls = _parsed(value, f"the function call of {where}")
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def _text(content: Any, where: str) -> str:
    """Return a content as one text, joining its parts if it has them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{where} has no text as its content")
    for number, part in enumerate(content, 1):
        if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError(f"part {number} of {where} is not text, and only text can be trained on")
    return "".join(part["text"] for part in content)


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Return the calls with their arguments as objects. A template would escape arguments that came as JSON text."""
    if not isinstance(calls, list):
        raise ValueError(f"the tool_calls of {where} must be a list")
    checked = []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call of {where} names no function")
        arguments = _parsed(function.get("arguments") or {}, f"the arguments of {where}")
        if not isinstance(arguments, dict):
            raise ValueError(f"the arguments of {where} must be a JSON object")
        function = function | {"arguments": arguments}
        checked.append(call | {"function": function} if "function" in call else function)
    return checked


def _parsed(value: Any, what: str) -> Any:
    """Return the value, parsed if it is JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} cannot be read as JSON ({error.msg})") from error
