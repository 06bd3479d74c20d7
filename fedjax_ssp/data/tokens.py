"""Makes a pretrained model's inputs: a row of token ids for each example, with -1 for padding."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.text.conventions import text_conventions
from fedjax_ssp.errors import InputError

PADDING = -1
_CURRENT_RULES = Rules()
_TEXTS_AT_ONCE = 10_000
_log = logging.getLogger(__name__)


def tokenise(model: str, texts: Sequence[str], length: int, rules: Rules = _CURRENT_RULES) -> np.ndarray:
    """Return a row of token ids for each text, cut or padded to `length`."""
    tokenizer = text_conventions(rules).tokenizer(model, max_tokens=length)
    rows = np.full((len(texts), length), PADDING, np.int32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        for row, ids in enumerate(tokenizer.encode(texts[start : start + _TEXTS_AT_ONCE], as_whole=True), start):
            rows[row, : len(ids)] = ids
    if full := int((rows[:, -1] != PADDING).sum()):
        _log.info("%s of %s texts reach data.max_tokens, where they are cut.", f"{full:,}", f"{len(texts):,}")
    return rows


def next_tokens(rows: np.ndarray) -> np.ndarray:
    """Return the token that follows each token, or `IGNORED` at the end of a row."""
    following = np.pad(rows[:, 1:], [(0, 0), (0, 1)], constant_values=PADDING)
    return np.where(following == PADDING, IGNORED, following)


def with_next_tokens(
    model: str, texts: Sequence[str], length: int, rules: Rules = _CURRENT_RULES
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens, and the one that follows each. The model's end-of-text follows the last."""
    rows = tokenise(model, texts, length + 1, rules)
    x, y = rows[:, :-1], next_tokens(rows)[:, :-1]
    if ends := text_conventions(rules).tokenizer(model).cell_ends():
        y = np.where((y == IGNORED) & (x != PADDING) & ~np.isin(x, ends), ends[0], y)
    return x, y.astype(np.int32)


def token_rows(origin: str, x: Any, vocabulary: int) -> np.ndarray:
    """Return the user's own token ids, checked. They may come as a dict of ids and an attention mask."""
    mask = None
    if isinstance(x, Mapping):
        parts = {name.removeprefix("input_").removeprefix("attention_"): np.asarray(part) for name, part in x.items()}
        if "ids" not in parts or any(parts[name].any() for name in parts.keys() - {"ids", "mask"}):
            raise InputError(f"{origin}: model.pretrained takes ids and a mask, but x holds {', '.join(x)}")
        x, mask = parts["ids"], parts.get("mask")
    ids = np.asarray(x)
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        raise InputError(
            f"{origin}: model.pretrained takes a table's data.text_column, or a row of token ids an example"
        )
    ids = ids.astype(np.int64) if mask is None else np.where(mask, ids.astype(np.int64), PADDING)
    if (wrong := (ids < PADDING) | (ids >= vocabulary)).any():
        raise InputError(f"{origin}: x[{wrong.any(axis=1).argmax()}] holds an id outside the model's {vocabulary:,}")
    return ids.astype(np.int32)
