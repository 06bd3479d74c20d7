"""How devices agree on one encoding of their tables, from summaries and never from rows.

column.py         `Column`, the agreed description of one column, and the codes of its categories
table_summary.py  what one device says about its columns
merging.py        the columns that follow from all the devices' summaries
question.py       those two steps as a `Question`, which can be asked locally or at sites
histograms.py     the knots of a linear spline, from the devices' histograms
public.py         under example-level privacy, the columns that `privacy.public` declares instead
file_summary.py   `Summary`, all that a device says about its file, of any kind of data
agreement.py      the whole `Encoding` that follows from the devices' `Summary` records
feature_rows.py   the model's features, from raw rows and the agreed columns
"""
