"""Files of token ids, as nanoGPT and llm.c write them. They are read as they are needed."""

import functools
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.corpus import Corpus
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.texts import refuse_people, vocabulary_of
from fedjax_ssp.data.windows import evenly_spaced, held_out_counts
from fedjax_ssp.errors import InputError, RunError, blaming

_MAX_PLACES, _MAX_WINDOWS, _MAX_ID = 2**18, 10**9, 2**22
_BYTES_AT_ONCE = 2**24
# llm.c begins a file with 256 numbers, of which the first tells the type.
_HEADER_BYTES, _HEADER_TYPES = 1024, {20240520: "uint16", 20240801: "uint32"}


class TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype
    start: int  # in bytes
    tokens: int
    highest: int
    digest: str
    modified: int


class TokenReader(NamedTuple):
    """A place is a file's number, the last window of its part of that file, and a window's number."""

    files: list[TokenFile]
    length: int  # of a window
    stride: int

    @property
    def holds_labels(self) -> bool:
        return True

    @property
    def digest(self) -> str:
        return "".join(file.digest for file in self.files)

    def blank(self) -> np.ndarray:
        return np.full((1, self.length), max(file.highest for file in self.files), np.int32)

    def read(self, places: np.ndarray) -> np.ndarray:
        """No file is mapped, so the pages that have been read do not stay with this process."""
        rows = np.empty((len(places), self.length + 1), np.int32)
        for row, (number, last, window) in zip(rows, places.tolist(), strict=True):
            file = self.files[number]
            try:
                with file.path.open("rb", buffering=0) as opened:
                    if os.fstat(opened.fileno()).st_mtime_ns != file.modified:
                        raise OSError("it has changed during the run")
                    opened.seek(file.start + window % (last + 1) * self.length * file.dtype.itemsize)
                    row[:] = np.frombuffer(opened.read(len(row) * file.dtype.itemsize), file.dtype)
            except OSError as error:
                raise RunError(f"{file.path}: {error.strerror or error}") from error
        return rows


def read(corpus: Corpus, config: Config) -> Dataset:
    refuse_people(config)
    keys, vocabulary = config.data, vocabulary_of(config)
    kind = keys.token_type or ("uint32" if (vocabulary or 0) > 2**16 else None)
    paths = [*corpus.files, *corpus.test_files]
    files = [_scanned(path, path.stat().st_mtime_ns, kind, vocabulary) for path in paths]
    windows = np.array([(file.tokens - 1) // keys.max_tokens for file in files])
    if windows.min() < 1:
        raise InputError(f"{paths[windows.argmin()]}: too short for a window of data.max_tokens")
    if windows.sum() > _MAX_WINDOWS:
        raise InputError(f"{keys.source}: has over {_MAX_WINDOWS:,} windows. Raise data.max_tokens.")

    own, given = windows[: len(corpus.files)], windows[len(corpus.files) :]
    kept = own if len(given) else own - held_out_counts(own, keys)
    # One place stands for several windows, so that their list fits in memory. A file's last one wraps around.
    stride = int(-(-kept.sum() // _MAX_PLACES))
    training = _places([np.arange(0, count, stride) for count in kept], kept)
    if len(given):
        chosen, starts = evenly_spaced(int(given.sum()), keys), np.cumsum(given) - given
        of_each = np.split(chosen, np.searchsorted(chosen, starts[1:]))
        test = _places([part - start for part, start in zip(of_each, starts, strict=True)], given, len(own))
    else:
        test = _places([np.arange(first, end) for first, end in zip(kept, own, strict=True)], own)

    def examples(places: np.ndarray, has_devices: bool) -> Examples:
        return Examples(places, places, np.array(corpus.devices)[places[:, 0]] if has_devices else None)

    return Dataset(
        examples(training, bool(corpus.devices)),
        examples(test, bool(corpus.devices) and not len(given)),
        keys.source,
        vocabulary=vocabulary,
        form="tokens",
        reader=TokenReader(files, keys.max_tokens, stride),
        test_is_held_out=not len(given),
    )


def _places(windows: list[np.ndarray], ends: np.ndarray, first_file: int = 0) -> np.ndarray:
    numbers = np.repeat(np.arange(len(windows)), [len(own) for own in windows])
    return np.stack([first_file + numbers, ends[numbers] - 1, np.concatenate(windows)], axis=1).astype(np.int32)


@functools.cache
def _scanned(path: Path, modified: int, kind: str | None, vocabulary: int | None) -> TokenFile:
    """One pass, for the digest and to find a wrong id before any training."""
    digest, tokens, highest = hashlib.sha256(), 0, 0
    with blaming(f"{path}: cannot be read"), path.open("rb") as file:
        dtype, start = _layout(path, file.read(_BYTES_AT_ONCE), kind)
        if (path.stat().st_size - start) % dtype.itemsize:
            raise InputError(f"{path}: is no whole number of {dtype.name} ids. Is it cut short? See data.token_type.")
        file.seek(start)
        while piece := file.read(_BYTES_AT_ONCE):
            digest.update(piece)
            ids = np.frombuffer(piece, dtype)
            if (highest := max(highest, int(ids.max()))) >= (vocabulary or _MAX_ID):
                raise InputError(
                    f"{path}: token {tokens + int(ids.argmax()):,} is {highest:,}, outside a vocabulary of "
                    f"{vocabulary or _MAX_ID:,}. Is it from another tokenizer, or of another data.token_type?"
                )
            tokens += len(ids)
    return TokenFile(path, dtype, start, tokens, highest, digest.hexdigest(), modified)


def _layout(path: Path, opening: bytes, kind: str | None) -> tuple[np.dtype, int]:
    """The ids' type, and where they begin."""
    if opening.startswith((b"PK\x03\x04", b"\x93NUMPY", b"\x1f\x8b\x08")):
        raise InputError(f"{path}: is an archive, and not bare ids. Write them with NumPy's tofile.")
    if declared := _HEADER_TYPES.get(int.from_bytes(opening[:4], "little")):
        return np.dtype(declared).newbyteorder("<"), _HEADER_BYTES
    halves = np.frombuffer(opening[: len(opening) // 4 * 4], "<u2")
    if kind is None and halves[::2].max(initial=0) >= 4 > halves[1::2].max(initial=0):
        raise InputError(f"data.token_type: every second id in {path} is about 0, so it is not uint16. Set that key.")
    return np.dtype(kind or "uint16").newbyteorder("<"), 0
