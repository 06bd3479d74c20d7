"""Reads the documents and chats in .txt and .jsonl files."""

import json
import re
import statistics
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.sources.text.chat_layouts import Chat
from fedjax_ssp.data.sources.text.conventions import ChatReader
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import suffix_of
from fedjax_ssp.inputs.text import column_name, read_text

_TEXT = "text"
_MESSAGES = "messages"
_DEVICE = "device"
# The fields in which a line may have its content. The first that it has is read.
_USUAL_FIELDS = (_MESSAGES, _TEXT, "conversations", "prompt")
_PROBED_LINES = 50
_PROBED_CHARACTERS = 2**18


class Record(NamedTuple):
    where: str  # the file and line, for error messages
    content: str | Chat
    device: str | None = None
    person: str | None = None

    @property
    def is_empty(self) -> bool:
        return isinstance(self.content, str) and not self.content.strip()


def read_records(path: Path, keys: DataConfig, consent: Consent | None, read_chat: ChatReader) -> list[Record]:
    """Return a record for each line of a .jsonl, with the empty ones. A .txt is one document."""
    text = unicodedata.normalize("NFC", read_text(path))
    if suffix_of(path) == ".jsonl":
        records = list(_lines(path, text, keys, consent, read_chat))
    elif "\0" in text:
        raise InputError(f"{path}: holds zero bytes, so it is no text. Save it with the UTF-8 encoding.")
    elif consent and _TEXT not in consent.columns and _looks_like_a_table(text):
        raise InputError(
            f"{path}: looks like a table, and as plain text every cell of it would be trained on. If it is text, "
            f"join with --allow-column {_TEXT}."
        )
    else:
        records = [Record(str(path), text)]
    if all(record.is_empty for record in records):
        raise InputError(f"{path}: holds no text")
    return records


def _lines(path: Path, text: str, keys: DataConfig, consent: Consent | None, read_chat: ChatReader) -> Iterator[Record]:
    wanted = [column_name(keys.text_column)] if keys.text_column else list(_USUAL_FIELDS)
    if consent and wanted[0] not in (_MESSAGES, _TEXT, *consent.columns):
        raise InputError(f"data.text_column: the coordinator asks for {wanted[0]}. See --allow-column.")
    if re.match(r"\s*\[", text):
        raise InputError(f"{path}: is one JSON array. Write each of its objects on a line of its own.")
    group = (consent and consent.group_column) or keys.group_column
    device = None if consent else keys.device_column
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield _record(where, line, wanted, device, None if group == "none" else group, read_chat)
        except json.JSONDecodeError as error:
            raise InputError(f"{where}: not one JSON object ({error.msg}, at character {error.colno})") from error
        except UnicodeError as error:
            raise InputError(f"{where}: holds half of a character, as an emoji that was cut") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: {error}") from error


def _record(
    where: str, line: str, wanted: list[str], device: str | None, group: str | None, read_chat: ChatReader
) -> Record:
    """Parse one line of a .jsonl. Its content is in the first of the `wanted` fields that it has."""
    if not isinstance(parsed := json.loads(line), dict):
        raise ValueError("not a JSON object")
    if "\\u" in line:  # an accent is the same letter however it is written
        parsed = json.loads(unicodedata.normalize("NFC", json.dumps(parsed, ensure_ascii=False)).encode())
    fields = {column_name(name): value for name, value in parsed.items() if value is not None}
    name = next((name for name in wanted if name in fields), None)
    if name is None:
        raise ValueError(f"has no {' or '.join(wanted)}, only {', '.join([*fields][:12])}. See data.text_column.")
    content = fields[name]
    # A prompt is a document only if data.text_column names it.
    if not isinstance(content, str) or name == _MESSAGES or (len(wanted) > 1 and name != _TEXT):
        content = read_chat(fields, name)
    elif not content.strip():
        return Record(where, content)
    if lacking := [name for name in (device, group) if name and column_name(name) not in fields]:
        raise ValueError(f"has no {lacking[0]}")
    ids = [fields.get(column_name(name)) for name in (device or _DEVICE, group or "")]
    owner, person = (None if value is None else str(value).strip() for value in ids)
    return Record(where, content, owner, person)


def _looks_like_a_table(text: str) -> bool:
    """Return whether the first lines have equally many fields. Commas and spaces count only beside numbers."""
    lines = [line.strip() for line in text[:_PROBED_CHARACTERS].split("\n") if line.strip()][:_PROBED_LINES]
    has_numbers = statistics.fmean(bool(re.search(r"\d", line)) for line in lines or [""]) > 0.5
    separators = [r"\t", ";", r"\|"]
    if has_numbers:
        separators += [",", r"\s+"]
    for separator in separators:
        counts = [len(re.findall(separator, re.sub(r'"[^"]*"', "x", line))) for line in lines]
        if len(counts) > 1 and (usual := statistics.mode(counts)) and counts.count(usual) >= 0.8 * len(counts):
            return True
    return False
