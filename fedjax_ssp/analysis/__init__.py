"""Statistics over sites: Table 1, exact regressions, and a finished model's scores.

Each is an `Analysis` (`ask.py`), with one `run` for local files and for real sites.

    describe.py      `describe`
        description.py, description_groups.py, description_survival.py    the sites' answers, by group, and over time
        table_one.py, quartiles.py, standardised_differences.py           the figures of Table 1
        paper_table.py, description_page.py                               how they are shown
    regression.py    `method.name = "newton"`
        design.py, terms.py, formula_terms.py                             from columns to terms
        stages.py, sums.py, newton.py                                     the checks, the questions and the solver
        estimates.py, propensity.py, site_estimates.py, meta_analysis.py  the tables of a fit
        proportional_hazards.py, absolute_risk.py                         those of Cox's model
        leave_site_out.py                                                 a fit without each site
    evaluate.py      `evaluate`
        new_rows.py, site_scores.py                                       a site's rows, and its scores
        validation.py, pooled_scores.py, pooled_calibration.py            the scores of all the sites
        language.py                                                       a language model's loss

    settings/        the config keys that each takes
    local*.py        run them on this machine's data
    flows.py         the rows of `flow.csv`
    api.py           `describe` for Python programs

The regression families are in `models/families/`, since a saved model needs its family to predict.
At real sites, `sites/coordinator/analyses.py` asks the questions and `sites/site/analysts/` answers them.
"""
