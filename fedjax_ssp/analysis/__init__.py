"""Statistics over sites: Table 1, exact regressions, and a finished model's scores.

Each is an `Analysis` (`ask.py`), with one `run` for local files and for real sites.

    describe.py      `describe`, with `description.py`, `table_one.py` and `description_page.py`
    regression.py    `method.name = "newton"`, with `design.py` (the terms), `sums.py` and `newton.py` (the solver)
    evaluate.py      `evaluate`, with `validation.py` (the scores) and `new_rows.py`
    settings/        the config keys that each takes
    local.py         runs them on this machine's data, with `local_description.py` and `local_ask.py`
    api.py           `describe` for Python programs

The regression families are in `models/families/`, since a saved model needs its family to predict.
At real sites, `sites/coordinator/analyses.py` asks the questions and `sites/site/analysts/` answers them.
"""
