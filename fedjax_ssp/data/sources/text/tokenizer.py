"""Converts text to tokens and back, by a model's own tokenizer or by characters."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import file_digest

_PIECE = 2**16  # characters
_PIECES_AT_ONCE = 256
# A token seldom spans such a line break, so a long text may be cut there.
_LINE_START = re.compile(r"(?<=\S\n)(?=\S)")


class _Piece(NamedTuple):
    """A part of a document."""

    text: str
    skipped: int  # its first tokens, which belong to the piece before
    before: list[int]  # special tokens to add
    after: list[int]


class HubTokenizer:
    """A Hugging Face tokenizer. `name` is a model or a folder, and `key` is the config key that named it."""

    # Llama 2 would put a space before each piece of a document, so a later piece starts with the end of the one before.
    _PIECE_CONTEXT = "\n"

    def __init__(self, name: str, key: str = "model.pretrained", max_tokens: int | None = None) -> None:
        self.name = name
        self.key = key
        hub.extra_module("tokenizers", key)
        self.path = hub.model_file(name, "tokenizer.json", key)
        self.compiled = _compiled(self.path, self.path.stat().st_mtime_ns, self._prepend_scheme(), max_tokens)

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """Return the tokenizer that the config names, if it names one."""
        if config.model.pretrained and config.data.tokenizer:
            raise InputError("data.tokenizer: model.pretrained has a tokenizer of its own")
        if config.data.tokenizer:
            return cls(config.data.tokenizer, "data.tokenizer")
        return cls(config.model.pretrained) if config.model.pretrained else None

    def _prepend_scheme(self) -> str | None:
        """Return where Transformers puts a space in a text, if this is Llama 2's kind of tokenizer."""
        if self.settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
            return None
        if self.settings.get("add_prefix_space") is False:
            return "never"
        return "always" if self.settings.get("legacy") else "first"

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return hub.read_settings(hub.optional_file(self.name, "tokenizer_config.json", self.key))

    @functools.cached_property
    def size(self) -> int:
        return max(self.compiled.get_vocab().values()) + 1

    @functools.cached_property
    def added_tokens(self) -> set[int]:
        """The special tokens, and any others that were added to the vocabulary."""
        return {token["id"] for token in hub.read_settings(self.path).get("added_tokens", [])}

    def digest(self) -> str:
        return file_digest(self.path)

    def special(self, role: str) -> str | None:
        """Return the text of a special token such as `eos_token`."""
        token = self.settings.get(role)
        return token.get("content") if isinstance(token, dict) else token

    @functools.cached_property
    def ends(self) -> list[int]:
        """The tokens that end a text, the usual one first."""
        named = self.special("eos_token")
        found = [self.compiled.token_to_id(named)] if isinstance(named, str) else []
        for file in ("config.json", "generation_config.json"):
            settings = hub.read_settings(hub.optional_file(self.name, file, self.key))
            found += np.ravel(settings.get("eos_token_id", [])).tolist()
        return [token for token in dict.fromkeys(found) if isinstance(token, int) and 0 <= token < self.size]

    def cell_ends(self) -> list[int]:
        """Return the tokens that end the text in a table's cell, the usual one first."""
        return self.ends

    @functools.cached_property
    def _end_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, map(self.compiled.id_to_token, self.ends)))

    def encode(self, texts: Sequence[str], as_whole: bool) -> list[list[int]]:
        """Return each text's tokens. A whole text gets any special tokens that the tokenizer puts around one, once."""
        if as_whole:
            start, end = map(self._spelt, self._around)
            texts = [text.removeprefix(start).removesuffix(end) for text in texts]
        return self._encoded(texts, as_whole)

    def _encoded(self, texts: Sequence[str], as_whole: bool) -> list[list[int]]:
        return [encoded.ids for encoded in self.compiled.encode_batch(list(texts), add_special_tokens=as_whole)]

    @functools.cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a whole text, and those after it."""
        whole, bare = (self._encoded(["a"], as_whole)[0] for as_whole in (True, False))
        if not bare or bare[0] not in whole:
            return [], []
        first = whole.index(bare[0])
        return whole[:first], whole[first + len(bare) :]

    def _spelt(self, tokens: Sequence[int]) -> str:
        return "".join(self.compiled.id_to_token(token) or "" for token in tokens)

    def stream(self, documents: Sequence[str]) -> np.ndarray:
        """Return the documents' tokens in one row, each between the tokenizer's start, if it has one, and its end."""
        pieces = [piece for document in documents for piece in self._pieces(document)]
        rows = []
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            batch = pieces[first : first + _PIECES_AT_ONCE]
            for piece, ids in zip(batch, self._encoded([piece.text for piece in batch], as_whole=False), strict=True):
                rows.append(np.array(piece.before + ids[piece.skipped :] + piece.after, np.int32))
        return np.concatenate(rows)

    def _pieces(self, document: str) -> list[_Piece]:
        """Cut a document into pieces that can be tokenised side by side."""
        start, end = self._missing_start_and_end(document)
        first, *later = _cut_at_lines(document)
        pieces = [_Piece(first, 0, start, [])]
        context = self._PIECE_CONTEXT
        for text in later:
            pieces.append(_Piece(context + text, len(self._encoded([context], as_whole=False)[0]), [], []))
        pieces[-1] = pieces[-1]._replace(after=end)
        return pieces

    def _missing_start_and_end(self, document: str) -> tuple[list[int], list[int]]:
        """Return the special tokens to put before and after a document, unless it has them already."""
        start, end = self._around[0], self.ends[:1]
        if document.startswith(self._spelt(start)):
            start = []
        if document.rstrip().endswith(self._end_texts):
            end = []
        return start, end

    def continued(self, prompt: list[int], tokens: list[int]) -> str:
        """Return the text that `tokens` add to the prompt. Decoded alone, they could lose a leading space."""
        return self.compiled.decode(prompt + tokens)[len(self.compiled.decode(prompt)) :]


@functools.lru_cache(maxsize=2)
def _compiled(path: Path, modified: int, prepend_scheme: str | None, max_tokens: int | None) -> Any:
    """Load a tokenizer.json, without the padding and truncation that it was saved with."""
    saved = hub.read_settings(path) | {"padding": None, "truncation": None}
    if prepend_scheme and "ByteLevel" not in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")]):
        # Llama 2's file puts a space after every special token. Transformers replaces these two steps of it.
        saved["normalizer"] = None
        saved["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": prepend_scheme,
            "split": False,
        }
    if max_tokens:
        saved["truncation"] = {"direction": "Right", "max_length": max_tokens, "strategy": "LongestFirst", "stride": 0}
    with as_input_error(f"{path}: damaged"):
        tokenizer = hub.extra_module("tokenizers").Tokenizer.from_str(json.dumps(saved))
        # From version 1.0 a tokenizer must be compiled. Transformers still installs 0.23.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _cut_at_lines(text: str) -> list[str]:
    cuts = [0]
    while found := _LINE_START.search(text, cuts[-1] + _PIECE):
        cuts.append(found.start())
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def character_codes(text: str, alphabet: str) -> np.ndarray:
    """Return each character's index in the alphabet plus 1, or 0 for a character outside it."""
    codes = np.zeros(0x110000, np.int32)
    codes[[*map(ord, alphabet)]] = np.arange(1, len(alphabet) + 1)
    return codes[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)]
