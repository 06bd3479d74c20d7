"""Statistical disclosure control: all that decides what may leave a site.

Start with `outputs.py`, which declares each thing that can leave and its rule. `gate.py` holds every answer against
those declarations, and `wording.py` makes the approval text, `--dry-run` and the manual's table from them.

The rules are in the other files. K is `privacy.smallest_cell`, and every rule counts people, not rows.

    cells.py          small cells, and the rounding of counts
    means.py          means and standard deviations
    quantiles.py      histograms
    survival.py       life tables
    tables.py         the summary and the description of a table, which use the four above
    site_file.py      what a site discloses before it trains or fits
    private_file.py   the same under DP-SGD
    scores.py         a model's scores, in training and in `evaluate`
    regression.py     the terms, leverage and rare levels of a regression
    allowance.py      how often a question may be asked
    differencing.py   what two studies would reveal together
    rehearsal.py      what a local run says about these rules

Identifier columns and forbidden columns never get this far: the reader drops them (`data/tables/consent.py`).
"""
