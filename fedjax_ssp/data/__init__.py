"""Examples: where they come from, and which device has which.

Data passes through these steps:

1. `sources/` reads `data.source` into a `Dataset` (`dataset.py`). A table goes through `tables/`, and `checks/` refuses
   data that would give a wrong result.
2. `federated.py` deals the examples to the devices (`partition.py`), and holds some out (`splits.py`, `validation.py`).
3. `encoding.py` converts features and labels to the model's inputs and targets. `labels.py`, `pixels.py`, `tokens.py`,
   `survival.py` and `packing.py` each handle one kind of value.

A real device reads only its own file, through `device_file.py`. `rules.py` says how an older run reads its data.
"""
