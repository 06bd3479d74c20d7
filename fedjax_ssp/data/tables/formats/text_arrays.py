"""Quick tests on a column of text. They read Arrow's buffers, which is far faster than going cell by cell."""

import numpy as np
import pandas as pd
import pyarrow as pa

TEXT = pd.StringDtype("pyarrow")
SAMPLE_SIZE = 200


def as_arrow(cells: pd.Series) -> pa.ChunkedArray:
    array = pa.array(cells.array)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def holds(cells: pa.ChunkedArray, character: str) -> bool:
    """Return whether any cell contains this ASCII character."""
    return any((data[ends[0] : ends[-1]] == ord(character)).any() for ends, data in map(_bytes_of, cells.chunks))


def holds_above(cells: pa.ChunkedArray, character: str) -> bool:
    """Return whether any cell contains a character that comes after this one in Unicode."""
    chunks = map(_bytes_of, cells.chunks)
    return any(data[ends[0] : ends[-1]].max(initial=0) > ord(character) for ends, data in chunks)


def is_indented(cells: pa.ChunkedArray) -> bool:
    """Return whether any cell begins with a space."""
    if not holds(cells, " "):
        return False
    chunks = map(_bytes_of, cells.chunks)
    return any(len(data) and (data.take(ends[:-1], mode="clip") == ord(" ")).any() for ends, data in chunks)


def has_leading_zero(cells: pa.ChunkedArray) -> np.ndarray:
    """Return whether each cell begins as `007` does, with a zero and another digit."""

    def of_chunk(chunk: pa.Array) -> np.ndarray:
        ends, data = _bytes_of(chunk)
        if not len(data):
            return np.zeros(len(chunk), bool)
        found = data.take(ends[:-1], mode="clip") == ord("0")
        if len(rows := np.flatnonzero(found)):
            second = data.take(ends[rows] + 1, mode="clip")
            found[rows] = (ends[rows + 1] - ends[rows] > 1) & (second >= ord("0")) & (second <= ord("9"))
        return found

    return np.concatenate([np.zeros(0, bool), *map(of_chunk, cells.chunks)])


def empty_as_null(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the column with nulls for its empty cells, without copying its text."""

    def of_chunk(chunk: pa.Array) -> pa.Array:
        ends, data = _bytes_of(chunk)
        is_valid = np.packbits(ends[1:] != ends[:-1], bitorder="little")
        return pa.Array.from_buffers(cells.type, len(chunk), [*map(pa.py_buffer, (is_valid, ends, data))])

    return pa.chunked_array(map(of_chunk, cells.chunks), cells.type)


def end_differently(cells: pa.ChunkedArray) -> bool:
    """Return whether no two cells have the same last eight bytes, which proves that they all differ."""

    def ends_of(chunk: pa.Array) -> np.ndarray:
        ends, data = _bytes_of(chunk)
        padded = np.concatenate([np.zeros(8, np.uint8), data[: ends[-1]]])
        words = np.ndarray(ends[-1] + 1, "<u8", padded, strides=(1,))
        return words[ends[1:]] >> (64 - 8 * np.minimum(np.diff(ends), 8)).astype(np.uint64)

    words = np.sort(np.concatenate([np.zeros(0, np.uint64), *map(ends_of, cells.chunks)]))
    return not (words[1:] == words[:-1]).any()


def sampled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return evenly spaced cells from the whole column. Arrow's own `take` would first join the chunks."""
    step, starts = max(1, len(cells) // SAMPLE_SIZE), np.cumsum([0, *map(len, cells.chunks)])
    some = [
        chunk.take(np.arange(-start % step, len(chunk), step))
        for chunk, start in zip(cells.chunks, starts, strict=False)
    ]
    return pa.chunked_array(some, cells.type)


def _bytes_of(chunk: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of the cells, with the last cell's end, and the bytes that they point into."""
    _, ends, data = chunk.buffers()
    if not len(chunk):
        return np.zeros(1, int), np.zeros(0, np.uint8)
    return np.frombuffer(ends, np.int64, len(chunk) + 1, 8 * chunk.offset), np.frombuffer(data or b"", np.uint8)
