"""Turns the text of an expression or a formula into a tree, or says where it goes wrong."""

import functools
import math
import re
from typing import Any, NamedTuple

from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name

MAX_LENGTH = 4000  # characters
MAX_DEPTH = 40
_SHOWN_AROUND = 50  # characters on each side of a mistake

_GRAMMAR = r"""
    ?expression: either
    formula: either "~" either
    ?either: both (_OR both)*
    ?both: claim (_AND claim)*
    ?claim: _NOT claim -> denial | comparison
    ?comparison: sum (COMPARE sum)* | sum [NOT] _IN choices -> membership
    choices: "[" _list "]" | "(" _list ")"
    ?sum: product (SIGN product)*
    ?product: interaction (TIMES interaction)*
    ?interaction: signed (":" signed)*
    ?signed: SIGN signed | power
    ?power: atom (_POWER signed)?
    ?atom: NUMBER -> number | TEXT -> text | (NAME | QUOTED) -> column | NAME "(" _list? ")" -> call | group
    group: "(" either ")"
    _list: either ("," either)*

    _OR.2: /or(?![\w.])/i
    _AND.2: /and(?![\w.])/i
    _NOT.2: /not(?![\w.])/i
    NOT.2: /not(?=\s+in(?![\w.]))/i
    _IN.2: /in(?![\w.])/i
    _POWER.2: "**" | "^"
    COMPARE: "==" | "!=" | "<=" | ">=" | "<" | ">"
    SIGN: "+" | "-"
    TIMES: "*" | "/"
    NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?(?![\w.])/i
    NAME: /[^\W\d][\w.]*/
    QUOTED: /`[^`]+`/
    TEXT: /'[^']*'|"[^"]*"/
    %ignore " "
"""
# What people type who know R, Stata or a word processor.
_HINTS = {
    r"=[<>]|<>": "Write >=, <= or !=.",
    r"=": "To compare, write ==.",
    r"&": "Write and.",
    r"\|": "Write or.",
    r"! ?is\.na": "Write not missing(x).",
    r"!": "Write not.",
    r"\.( |$)": "Name each column. For all the other columns, leave the formula out and set data.label_column.",
    r"%in%|c\(": "Write x in ['a', 'b'].",
    r"[\u2018\u2019\u201c\u201d]": "Use straight quotation marks.",
    r"[\u2264\u2265\u2260\u2212\u2013\u00d7]": "Use <=, >=, !=, - or *.",
    r"['\"`]": "A quotation mark may lack its partner.",
    r"\w": "Put a column's name between `backticks` if it has spaces or signs, or starts with a digit.",
}
_RANDOM_EFFECTS = (
    "There are no random effects. For an intercept at each site, add the term site. For a random-effects mean of the "
    "sites' own estimates, set model.site_estimates. Between two conditions, write or."
)
_TRUTHS = {"true": 1.0, "false": 0.0}


class Node(NamedTuple):
    """A part of an expression. `kind` is a rule of the grammar."""

    kind: str
    value: Any  # a number, a text, a column's or function's name, or the operators between the parts
    parts: tuple["Node", ...]
    start: int
    end: int


class Source(NamedTuple):
    """The text of an expression, and the config key that has it."""

    key: str
    text: str

    def written(self, node: Node) -> str:
        return self.text[node.start : node.end]

    def mistake(self, place: int, problem: str) -> InputError:
        """Return the error for a problem at an index of the text, which it quotes and marks."""
        start = max(0, place - _SHOWN_AROUND)
        quoted = self.text[start : place + _SHOWN_AROUND]
        return InputError(
            f"{self.key}: at character {place + 1}: {problem}\n    {quoted}\n    {' ' * (place - start)}^"
        )


def read(key: str, text: str, rule: str) -> tuple[Source, Node]:
    """Parse a text as an "expression" or a "formula"."""
    import lark  # only a config with an expression pays for it

    if len(text) > MAX_LENGTH:
        raise InputError(f"{key}: has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    # An officer must be able to read it, so nothing may be invisible.
    plain = re.sub(r"\s", " ", text).strip()
    source = Source(key, "".join(letter if letter.isprintable() else "?" for letter in plain))
    if hidden := [place for place, letter in enumerate(plain) if not letter.isprintable()]:
        raise source.mistake(hidden[0], "an invisible character is here.")
    try:
        tree = _parser().parse(source.text, rule)
    except lark.UnexpectedInput as error:
        raise _unreadable(source, error, rule) from None
    return source, _node(source, tree, 0)


@functools.cache
def _parser() -> Any:
    import lark

    return lark.Lark(_GRAMMAR, parser="lalr", start=["expression", "formula"], propagate_positions=True)


def _unreadable(source: Source, error: Any, rule: str) -> InputError:
    text = source.text
    if getattr(getattr(error, "token", None), "type", "") == "$END":
        if rule == "formula" and "~" not in text:
            return source.mistake(0, "a formula needs a ~, as in outcome ~ age + sex.")
        is_open = text.count("(") + text.count("[") > text.count(")") + text.count("]")
        return source.mistake(len(text), "a bracket is not closed." if is_open else "it ends too soon.")
    rest = text[error.pos_in_stream :]
    hint = next((hint for pattern, hint in _HINTS.items() if re.match(pattern, rest)), "")
    is_in_term = re.search(r"[~+] ?\([\w. +]*$", text[: error.pos_in_stream])
    if rule == "formula" and is_in_term and re.match(r"\|\|? ?[\w.:/]+ ?\)", rest):
        hint = _RANDOM_EFFECTS
    return source.mistake(error.pos_in_stream, f"{rest.split()[0][:20]} is not expected here. {hint}".strip())


def _node(source: Source, tree: Any, depth: int) -> Node:
    kind, start, end = str(tree.data), tree.meta.start_pos, tree.meta.end_pos
    if depth > MAX_DEPTH:
        raise source.mistake(start, f"it is nested more than {MAX_DEPTH} deep. Name a part of it in data.derive.")
    words = tuple(str(child) for child in tree.children if isinstance(child, str))
    parts = tuple(_node(source, child, depth + 1) for child in tree.children if hasattr(child, "data"))
    value: Any = words
    if kind == "number":
        if math.isinf(value := float(words[0])):
            raise source.mistake(start, "this number is too large.")
    elif kind == "text":
        value = words[0][1:-1]
    elif kind == "call":
        value = words[0].lower()
    elif kind == "column" and words[0].lower() in _TRUTHS:
        kind, value = "number", _TRUTHS[words[0].lower()]
    elif kind == "column":
        value = column_name(words[0].strip("`"))
    elif kind == "signed" and parts[0].kind == "number":
        kind, value, parts = "number", -parts[0].value if words[0] == "-" else parts[0].value, ()
    return Node(kind, value, parts, start, end)


def ungrouped(node: Node) -> Node:
    """Return a node without the brackets around it."""
    while node.kind == "group":
        node = node.parts[0]
    return node
