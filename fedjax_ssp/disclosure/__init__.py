"""Statistical disclosure control: everything that decides what may leave a site.

No row of a site's table is sent. What can leave are counts, means, histograms, sums, scores and model updates, and
only in a study that the site has approved. K is the minimum cell size, `privacy.smallest_cell`, which is five by
default. A *small cell* is a group of 1 to K - 1 people. Every rule counts people, not rows.

To learn what may leave, read these:

    studies/          for each kind of study, what can leave, with its fields and its rule, in plain words
    gate.py           every answer passes it, and it stops any field that is not declared there for the running study

A site that refuses or leaves a study also sends a reason, which `gate.reason_for_coordinator` chooses. The message of a
`Declined` error, from any package, is sent as written. It quotes no cell, but may state a fact about the table, such as
that it is too small. Any other error's message stays at the site.

These files apply the rules to the figures:

    cells.py          small cells, and the rounding of counts
    means.py          means and standard deviations, and the dominance rule
    quantiles.py      histograms
    survival.py       the counts behind survival curves
    tables.py         Table 1 and the summary of a table's columns, made with the four files above
    site_file.py      the summary that a site sends before it trains or fits
    private_file.py   the same summary under DP-SGD
    scores.py         a model's scores, during training and in `evaluate`
    regression.py     a regression's terms, rare levels and leverage

These look at more than one answer:

    limits.py         counts the questions that a site has answered under one approval
    differencing.py   finds what two studies would reveal together
    review.py         checks a study against the site's own table, before it is approved

These explain the rules to people:

    wording.py        the approval text, `--dry-run` and the manual's table, all made from `studies/`
    rehearsal.py      what a run on local files says that real sites would refuse

`study_names.py` has only the names of the kinds of study, for the commands that read no table.

Three protections are in other packages:

- Identifier columns and forbidden columns never get this far. The reader drops them (`data/tables/consent.py`).
- DP-SGD adds noise to model updates, and secure aggregation masks updates and sums (`sites/differential_privacy/` and
  `sites/secure_aggregation/`). Without them, a dishonest coordinator could work out rows from updates or sums.
- Each regression family says which rows count as having an event (`Family.outcome_cells` in `models/families/`).
"""
