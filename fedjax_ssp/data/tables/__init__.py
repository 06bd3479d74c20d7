"""From a table's file to examples. Start at `examples.from_tables`, and then read `TableReader.read`.

`data/sources/table_files.py` and `data/sources/frames.py` find the tables, and take them through these steps:

1. Parse the file into a `Table`, whose cells are all text.
       formats/         CSV, Parquet, JSON lines, Excel, Stata, SPSS, SAS and data frames
       translation.py   at a site, its own names, codes and units become the study's
2. Give each column its role, from the config alone.
       examples.py      the entry point; it chooses today's reader or one of `legacy/tables.py`
       plan.py          label, time, text, device, group, categorical or ignored
       site_column.py   the column `site`, where the config reads it and the table lacks it
       expression_checks.py   whether the expressions fit the columns and a site's policy
       cohort.py        the eligible rows; `derived.py` adds the variables, from `expression_cells.py`
3. Read the cells. `data/checks/` looks at what is read.
       reader.py        the order of the steps below
       value_labels.py  the codes and labels of Stata, SPSS and SAS files
       mixed_codings.py   whether the files of one folder write their categories alike
       levels.py        the declared order of a column's levels
       label_column.py  classes, targets or times; rows without one are left out
       features.py      which of the other columns are features
       cells.py         whether one column is numbers or categories, and its values
       groups.py        each row's person and device; `people.py` compares the columns of ids
       subgroups.py     the column `data.by`
       parsed.py        the result
4. Sort the rows into a `Dataset`.
       held_out.py      the rows of `data.test_where`
       exclusions.py    the counts of the rows that are left out
       ordering.py      one order, whatever the file's
5. Agree with the other devices on how the columns become features.
       schema/          from each device's summary to the `Encoding`

At a site, `consent.py` holds what its policy releases, `site_rules.py` enforces that during step 3, and
`row_identity.py` hashes the rows for the check on differencing. `new_rows.py` reads the rows to predict from.

All steps share `numbers.py` (decimal marks and units), `spelling.py` (when two spellings are one category),
`missing.py` (`data.missing`) and `config_lines.py` (the line that a refusal suggests).
"""
