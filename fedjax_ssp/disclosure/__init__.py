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
    exclusions.py     the numbers of rows that a filter leaves out
    means.py          means and standard deviations, and the dominance rule
    quantiles.py      histograms, and the finer ones for quartiles
    survival.py       the counts behind survival curves, and the log-rank sums
    tables.py         a table's levels and small cells, and the summary of its columns
    groups.py         the groups of `data.by`, and the rows that are in none
    description.py    a site's part of Table 1, made with the files above
    site_file.py      the summary that a site sends before it trains or fits
    private_file.py   the same summary under DP-SGD
    scores.py         a model's scores, during training and in `evaluate`, and the sums for its calibration
    subgroups.py      the same scores by `data.by`
    regression.py     a regression's terms, rare levels and leverage, and a site's own estimates
    interactions.py   the cells that a formula's interactions and splines set apart
    weights.py        propensity weights that rest on a few people
    hazards.py        the baseline hazard of Cox's model
    own_trainer.py    the counts of a site's own trainer, whose weights and metrics cannot be checked

These look at more than one answer:

    limits.py         counts the questions that a site has answered under one approval
    differencing.py   finds what two studies would reveal together
    protocols.py      makes the analyses of one protocol round their counts together
    review.py         checks a study against the site's own table, before it is approved

These explain the rules to people:

    wording.py        the approval text, `--dry-run` and the manual's table, all made from `studies/`. An approval
                      stores a hash of each output's words and fields, and covers no other.
    rehearsal.py      what a run on local files says that real sites would refuse
    lone_files.py     rereads each file of such a run alone, as its site would

`study_names.py` has only the names of the kinds of study, for the commands that read no table.

Three protections are in other packages:

- Identifier columns and forbidden columns never get this far. The reader drops them, and refuses an expression
  that reads one (`consent.py`, `site_rules.py` and `expression_checks.py` in `data/tables/`).
- DP-SGD adds noise to model updates, and secure aggregation masks updates and sums (`sites/differential_privacy/` and
  `sites/secure_aggregation/`). Without them, a dishonest coordinator could work out rows from updates or sums.
- Each regression family says which rows count as having an event (`Family.outcome_cells` in `models/families/`).
"""
