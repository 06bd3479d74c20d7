"""Recognises identifier columns: ids, names, row numbers and dates.

They are no features, and none of their values leaves a site. Each `reason_` function returns why a column is one, or
None.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.numbers import sample_of
from fedjax_ssp.data.tables.schema.column import FREE_TEXT
from fedjax_ssp.inputs.text import number_or_nan

NAMED_LIKE_AN_ID = "it is named like an id or a name"
NAMED_LIKE_A_ROW_NUMBER = "it is named like a row number"
DATES = "it holds dates or times"
MANY_VALUES = "it looks like an id or free text, with over 20 values and none in a twentieth of the rows"
BY_VALUES = (MANY_VALUES, FREE_TEXT)  # the reasons that rest on a guess from the values alone

_PERSON = "(patient|subject|person|participant|customer|client|user)"
_SOMEONE = f"({_PERSON}|pat|pt|subj|usubj|member|employee|student|borrower|applicant|respondent|donor|cust)"
_VISIT = "(visit|encounter|admission|hadm|stay|episode|sample|specimen|record|order|transaction|loan|claim)"
_THING = (
    f"({_SOMEONE}|{_VISIT}|case|chart|account|acct|card|policy|nhs|hospital|site|study|medical_?record|serial|phone)"
)
_NUMBER = "(no|nr|nbr|num|number|#|code|key|ref)"
_PERSONS_ID = re.compile(
    rf"{_PERSON}|id|(unique_?)?[pe]id|seqn|(.*_)?({_SOMEONE}_?(id|identifier|{_NUMBER})|mrn|ssn|nhs_?{_NUMBER})"
)
_NAME = re.compile(rf"(.*_)?((first|last|given|family|full|sur|fore|{_PERSON})?name|initials|e_?mail)")
_ID = re.compile(rf"(.*_)?(id|identifier|[ug]uid|iban)(_\d+)?|id_.*|(.*_)?{_THING}_?(id|{_NUMBER})|.*{_THING}id")
_ROW_NUMBER = re.compile(rf"unnamed_\d+|index|idx|level_0|(row|line)_?(id|index|{_NUMBER})|row|row_?names?|obs|nr|#")
_DATE_NAME = re.compile(
    r"(?!.*(?<![a-z])to_date$)(.*_)?(date|dob|birthday|birthdate|timestamp|datetime)|(date|dob|timestamp)_.*"
)
_TIME_NAME = re.compile(r".*(time|_at|_on|_ts|epoch|created|updated|modified|mitted|discharged|started)|ts")

_PHONE_NAME = re.compile(r"(.*_)?((tele|cell|mobile|home|work)?phone|tel|mobile|cell|fax)(_?\d)?")
_DAY_NAME = re.compile(
    r"(.*_)?(dt|dte|dat|dod|born|birth|admitted|admission|admit|discharged?|died|death|diagnosed|enrolled)"
    r"|dt_.*|.*(dt|date|_on|_at)"
)
_PHONE_NUMBER = re.compile(r"\+?\(?(\d[ ()/-]*){7,15}(\.0)?")
_SERIAL_DAYS = (3000, 80_000)  # of a median, counted from 1900 as Excel does, or from 1960 as SAS and Stata do

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = r"([01]?\d|2[0-4]):[0-5]\d(:[0-6]\d([.,]\d+)?)? ?([ap]m)? ?(z|[a-z]{3,4}|[+-]\d\d(:?\d\d)?)?"
_DAYS = [
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"[0-3]?\d[-/.] ?[0-3]?\d[-/.] ?(\d\d|\d{4})",
    r"(19|20)\d\d[-/](0[1-9]|1[0-2])",
    r"(0?[1-9]|1[0-2])/(19|20)\d\d",
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(t?\d{4}|t?\d{6})?",
    rf"(\w+,? )?\d\d?\.?[- ]?{_MONTH}\.?[-, ]*\d{{2,4}}",
    rf"(\w+,? )?{_MONTH}\.?[- ](\d\d?,? )?\d{{2,4}}",
    r"[0-3]?\d\.? (de )?[^\W\d]{3,10}\.? (de )?(19|20)\d\d",  # a month in any language
]
_DATE = re.compile(rf"({'|'.join(_DAYS)})([t, :]+{_TIME.replace(':', '[:.]')})?|{_TIME}", re.IGNORECASE)
_DATE_OR_UNIX_TIME = re.compile(rf"{_DATE.pattern}|1\d{{9}}(\d{{3}})?(\.\d+)?", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_FIRST_DATE = 19000101
_MAX_VALUES = 20


def reason_by_name(name: str) -> str | None:
    words = _words(name)
    if _ROW_NUMBER.fullmatch(words):
        return NAMED_LIKE_A_ROW_NUMBER
    if any(pattern.fullmatch(words) for pattern in (_PERSONS_ID, _NAME, _ID)):
        return NAMED_LIKE_AN_ID
    return DATES if _DATE_NAME.fullmatch(words) else None


def reason_by_name_and_numbers(tables: Sequence[Table], name: str) -> str | None:
    """Return why a column such as `phone` or `admitted` is an identifier. With flags or small counts, it is not."""
    words = _words(name)
    is_phone = _PHONE_NAME.fullmatch(words)
    is_day = _DAY_NAME.fullmatch(words)
    if not (is_phone or is_day):
        return None
    cells = [cell for table in tables if name in table.cells for cell in sample_of(table.bytes_in(name))]
    if is_phone and 2 * sum(bool(_PHONE_NUMBER.fullmatch(cell)) for cell in cells) > len(cells):
        return NAMED_LIKE_AN_ID
    numbers = [abs(number) for number in map(number_or_nan, cells) if np.isfinite(number)]
    is_serial = len(numbers) > 2 and _SERIAL_DAYS[0] <= np.median(numbers) <= _SERIAL_DAYS[1]
    return DATES if is_day and is_serial else None


def names_a_person(name: str) -> bool:
    return bool(_PERSONS_ID.fullmatch(_words(name)))


def names_a_visit(name: str) -> bool:
    return bool(re.match(f"(.*_)?{_VISIT}|.*{_VISIT}id", _words(name))) and not names_a_person(name)


def holds_dates(tables: Sequence[Table], name: str) -> bool:
    """Return whether most of a column's cells with digits are dates or times. A word such as `alive` is ignored."""
    numbers = (table.plain_numbers(name) for table in tables)
    if all(values is not None and not (values >= _FIRST_DATE).any() for values in numbers):
        return False
    cells = [cell for table in tables for cell in sample_of(table.bytes_in(name)) if _DIGIT.search(cell)]
    if all(cell.startswith("1:") for cell in cells):  # titres, such as 1:16
        return False
    pattern = _DATE_OR_UNIX_TIME if _TIME_NAME.fullmatch(_words(name)) else _DATE
    others = (cell for cell in cells if not _is_date(cell, pattern))
    return len(list(itertools.islice(others, most := len(cells) // 5 + 1))) < most


def _is_date(cell: str, pattern: re.Pattern[str]) -> bool:
    # pandas writes 20200131 as 20200131.0 in a column that has a missing value.
    return bool(pattern.fullmatch(cell) or pattern.fullmatch(re.sub(r"\.0+$", "", cell)))


def has_many_values(codes: np.ndarray) -> bool:
    """Return whether a text column has as many values as ids do. `codes` are its rows' levels, or NaN if missing."""
    if np.fmax.reduce(codes, initial=0) < _MAX_VALUES:
        return False
    rows = np.bincount(codes[~np.isnan(codes)].astype(int))
    return bool(np.count_nonzero(rows) > _MAX_VALUES and _MAX_VALUES * rows.max() < len(codes))


def _words(name: str) -> str:
    return re.sub(r"[^\w#]+|_+", "_", name).replace("__", "_").strip("_")
