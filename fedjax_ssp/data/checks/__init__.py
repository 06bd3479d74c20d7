"""Checks on data that can be read, but would give a wrong result.

A check on one device's data is a function that yields a `Finding` for each problem:

    findings.py        `Finding`, and `enforce`, which turns findings into refusals and warnings
    entry_errors.py    rows of totals, units or headings, and codes such as 999 for a missing value
    outcomes.py        labels that are unknown or mistyped, and censoring flags
    label_spelling.py  which of some labels looks mistyped, in a table or anywhere else
    copies.py          copied rows and files
    identifiers.py     the identifier columns, which could name people and are no features
    guesses.py         guesses that a regression must not rest on

A check across devices reads their summaries, and returns what it finds by device:

    mismatches.py      files that cannot be used together
    differences.py     a site whose units, codes or missing values stand out
"""
