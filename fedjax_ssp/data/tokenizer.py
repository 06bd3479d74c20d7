"""From text to tokens and back: by a model's own tokenizer, or by characters."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp import hub
from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.paths import file_digest

_PIECE, _PIECES_AT_ONCE = 2**16, 256
# Tokens seldom reach over such a place, so a long text may be cut there.
_LINE_START = re.compile(r"(?<=\S\n)(?=\S)")


class HubTokenizer:
    """`name` is a model or a folder, and `key` the config key that gave it. Texts are cut at `max_tokens`."""

    def __init__(self, name: str, key: str = "model.pretrained", max_tokens: int | None = None) -> None:
        self.name, self.key = name, key
        hub.extra_module("tokenizers", key)
        self.path = hub.model_file(name, "tokenizer.json", key)
        self.compiled = _compiled(self.path, self.path.stat().st_mtime_ns, max_tokens)

    @staticmethod
    def of(config: Config) -> "HubTokenizer | None":
        if config.model.pretrained and config.data.tokenizer:
            raise InputError("data.tokenizer: model.pretrained has a tokenizer of its own")
        if config.data.tokenizer:
            return HubTokenizer(config.data.tokenizer, "data.tokenizer")
        return HubTokenizer(config.model.pretrained) if config.model.pretrained else None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return hub.read_settings(hub.optional_file(self.name, "tokenizer_config.json"))

    @functools.cached_property
    def size(self) -> int:
        return max(self.compiled.get_vocab().values()) + 1

    def digest(self) -> str:
        return file_digest(self.path)

    def special(self, role: str) -> str | None:
        """The text of a token such as `eos_token`."""
        token = self.settings.get(role)
        return token.get("content") if isinstance(token, dict) else token

    @functools.cached_property
    def ends(self) -> list[int]:
        """The tokens that end a text, the usual one first."""
        named = self.special("eos_token")
        found = [self.compiled.token_to_id(named)] if isinstance(named, str) else []
        for file in ("config.json", "generation_config.json"):
            found += np.ravel(hub.read_settings(hub.optional_file(self.name, file)).get("eos_token_id", [])).tolist()
        return [token for token in dict.fromkeys(found) if isinstance(token, int) and 0 <= token < self.size]

    def encode(self, texts: Sequence[str], as_whole: bool) -> list[list[int]]:
        """A whole text also gets any special tokens that the tokenizer puts around one."""
        encoded = self.compiled.encode_batch(list(texts), add_special_tokens=as_whole)
        return [one.ids for one in encoded]

    def stream(self, documents: Sequence[str]) -> np.ndarray:
        """Their tokens in one row, each between the tokenizer's start, if it has one, and its end."""
        whole, bare = (self.encode(["a"], as_whole)[0] for as_whole in (True, False))
        start = whole[: whole.index(bare[0])] if bare else []
        pieces = [
            (at == 0, piece, at + 1 == len(own)) for own in map(_pieces, documents) for at, piece in enumerate(own)
        ]
        rows = []
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            begins, texts, finishes = zip(*pieces[first : first + _PIECES_AT_ONCE], strict=True)
            encoded = zip(begins, self.encode(texts, as_whole=False), finishes, strict=True)
            rows += [np.array(start * before + ids + self.ends[:1] * after, np.int32) for before, ids, after in encoded]
        return np.concatenate(rows)

    def continued(self, prompt: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add. By themselves, they could lose a leading space."""
        return self.compiled.decode(prompt + tokens)[len(self.compiled.decode(prompt)) :]


@functools.lru_cache(maxsize=2)
def _compiled(path: Path, modified: int, max_tokens: int | None) -> Any:
    """Load a tokenizer.json, without the padding and truncation that it was saved with."""
    saved = hub.read_settings(path) | {"padding": None, "truncation": None}
    if max_tokens:
        saved["truncation"] = {"direction": "Right", "max_length": max_tokens, "strategy": "LongestFirst", "stride": 0}
    with blaming(f"{path}: damaged"):
        tokenizer = hub.extra_module("tokenizers").Tokenizer.from_str(json.dumps(saved))
        # From version 1.0 a tokenizer must be compiled. Transformers still installs 0.23.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _pieces(text: str) -> list[str]:
    cuts = [0]
    while found := _LINE_START.search(text, cuts[-1] + _PIECE):
        cuts.append(found.start())
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def character_codes(text: str, alphabet: str) -> np.ndarray:
    """A character's code is its place in the alphabet plus 1, and 0 is any other."""
    codes = np.zeros(0x110000, np.int32)
    codes[[*map(ord, alphabet)]] = np.arange(1, len(alphabet) + 1)
    return codes[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)]
