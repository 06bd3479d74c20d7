"""Regular expressions for RE2 that match exactly the cells which `predict` reads as a given word.

ONNX can neither normalise Unicode nor lower a case as Python does, and RE2's own rules for case differ from Python's.
So a pattern lists every spelling of each letter.
"""

import functools
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from fedjax_ssp.data.tables.spelling import tidied

# What a reader does to the case of a cell before it compares it: `str` for nothing, `str.lower` or `str.casefold`.
Fold = Callable[[str], str]

_SPACE = r"[\t-\r\x1c-\x1f\x85\p{Z}]"  # as `str.isspace`
_LONGEST_FOLD = 3  # letters that one character can stand for, as the ligature ffi does
_MAX_REORDERED = 4  # marks on one letter
_SIGMAS = "\N{GREEK SMALL LETTER SIGMA}\N{GREEK SMALL LETTER FINAL SIGMA}"


def category(word: str, fold: Fold) -> str:
    """Return the pattern of the cells for which `fold(tidied(cell))` is the word."""
    if re.fullmatch(r"-?(0|[1-9][0-9]*)", word):
        return rf"('?\+)?{word}([.,]0*)?|{_quote(word)}{word}([.,]0*)?"
    spelt = f"{_SPACE}+".join(_spelt(part, fold) for part in word.split(" "))
    if tidied(word.replace(".", ",")) == word:  # a number, with either decimal mark
        spelt = spelt.replace(_escaped("."), "[.,]")
    return _quote(word) + spelt


def literal_category(word: str) -> str:
    """Return the pattern of a category for a model under `Rules.reads_literally`, to which `07.50` is `7.5`."""
    if number := re.fullmatch(r"(-?)([0-9]+)(?:\.([0-9]+))?", word):
        sign, whole, fraction = number.groups()
        start = "'?-" if sign else r"('?\+)?"
        if fraction:
            return f"{start}0*{whole.lstrip('0')}[.,]{fraction}0*"
        return f"{start}(0*{whole}([.,]0*)?{'|[.,]0+' if whole == '0' else ''})"
    return _quote(word) + f"{_SPACE}+".join(_spelt(part, str.lower) for part in word.split(" "))


def missing_code(code: str) -> str:
    """Return the pattern of the cells that `cells.is_missing` takes for this code of `data.missing`."""
    word = _lower_by_letter(tidied(code))
    zeros = "([.,]0*)?" if re.fullmatch("-?[0-9]+", word) else ""
    return _quote(word) + _spelt(word, _lower_by_letter) + zeros


def whole_cell(patterns: Iterable[str]) -> str:
    """Return the pattern of a cell that is any of these, with any white space around it."""
    return f"{_SPACE}*({'|'.join(patterns)}){_SPACE}*"


def _quote(word: str) -> str:
    """Return the pattern of the optional apostrophe that a spreadsheet's cell has before a would-be formula."""
    return "'?" if word.startswith(("=", "+", "@", "-")) else ""


def _lower_by_letter(text: str) -> str:
    """Lower the case as Arrow does, with one letter for each and no regard to its neighbours."""
    return "".join(letter.lower()[0] for letter in text)


def _spelt(word: str, fold: Fold) -> str:
    """Return the pattern of every spelling of a word without spaces."""
    starts = [place for place, character in enumerate(word) if not place or unicodedata.category(character)[0] != "M"]
    edges = [*starts, len(word)]  # between letters, each of which keeps its marks

    def spellings(first: int, end: int) -> list[str]:
        before, text, after = word[: edges[first]], word[edges[first] : edges[end]], word[edges[end] :]
        if not any(sigma in text for sigma in _SIGMAS):  # the only letter whose lower case depends on its place
            before = after = ""
        return _spellings(text, fold, before, after, is_one_letter=end - first == 1)

    def pattern(first: int, end: int) -> str:
        """Halve the letters. One character may also stand for those on both sides of the cut, as ß does for ss."""
        if end - first <= 1:
            return _any_of(spellings(first, end)) if end > first else ""
        cut = (first + end) // 2
        options = [pattern(first, cut) + pattern(cut, end)]
        for start in range(max(first, cut - _LONGEST_FOLD + 1), cut):
            for stop in range(cut + 1, min(end, start + _LONGEST_FOLD) + 1):
                if joined := spellings(start, stop):
                    options.append(pattern(first, start) + _any_of(joined) + pattern(stop, end))
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return pattern(0, len(starts))


@functools.lru_cache(maxsize=2**14)
def _spellings(text: str, fold: Fold, before: str, after: str, is_one_letter: bool) -> list[str]:
    """Return the spellings of one letter with its marks, or the single characters that stand for several letters."""
    candidates = set(_characters().get(_loosely(text), ()))
    if is_one_letter:
        base, *marks = list(_loosely(text))
        orders = itertools.permutations(marks) if len(marks) <= _MAX_REORDERED else [tuple(marks)]
        candidates |= {text, *(spelling for order in orders for spelling in _composed(base + "".join(order)))}
    wanted = before + text + after
    return sorted(
        option for option in candidates if fold(unicodedata.normalize("NFC", before + option + after)) == wanted
    )


def _composed(text: str) -> Iterator[str]:
    """Yield the strings that are the same as decomposed text but for case and composition."""
    if not text:
        yield ""
    for length in range(1, min(len(text), 1 + _MAX_REORDERED) + 1):
        firsts = _characters().get(_loosely(text[:length]), [])
        if length == 1:
            firsts = [text[0], *firsts]
        for first in firsts:
            yield from (first + rest for rest in _composed(text[length:]))


def _loosely(text: str) -> str:
    """Return text without case and with its letters decomposed, which is the same for all its spellings."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", text).casefold())


@functools.cache
def _characters() -> dict[str, list[str]]:
    """Return the characters that differ from their loose form, by that form."""
    # `_lower_by_letter` turns a dotted capital I, composed or not, into a plain i.
    found = defaultdict(list, {"i": ["\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "I\N{COMBINING DOT ABOVE}"]})
    for character in map(chr, range(0x30000)):  # no later one has a case or a decomposition
        if (loose := _loosely(character)) != character:
            found[loose].append(character)
    return dict(found)


def _any_of(spellings: list[str]) -> str:
    escaped = [_escaped(spelling) for spelling in spellings]
    if not escaped:
        return r"[^\x{0}-\x{10ffff}]"  # no cell is read so
    return escaped[0] if len(escaped) == 1 else f"(?:{'|'.join(escaped)})"


def _escaped(text: str) -> str:
    return "".join(char if char.isascii() and char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)
