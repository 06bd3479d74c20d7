"""Each device's `Flow`, from a table on this machine or from the summary of a file that the device keeps."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.flow import TEST, VALIDATION, Excluded, Flow, by_criterion, combined
from fedjax_ssp.data.splits import Split
from fedjax_ssp.data.tables.schema.file_summary import Summary

_MAX_LISTED = 1000  # sites


def flows_in(data: Dataset, owner: np.ndarray, split: Split, keys: DataConfig, no_label: str) -> dict[str, Flow]:
    """Return the flow of each site that a table names, and under the empty name that of any other rows."""
    if not data.is_read_from_tables:
        return {}
    names = data.device_names() or [""]
    site = owner if data.train.device is not None else np.zeros_like(owner)

    def counted(rows: np.ndarray | None) -> Counter[str]:
        counts = [] if rows is None else np.bincount(site[rows]).tolist()
        return Counter(dict(zip(names, counts, strict=False)))

    used, validation = counted(split.training), counted(split.validation)
    test = _by_device(data.test) if data.test else counted(split.test)
    incomplete = counted(split.training[_is_incomplete(data.train.x)[split.training]] if data.is_table else None)
    flows = {}
    for name in dict.fromkeys([*names, *test, *data.excluded]):
        excluded = data.excluded.get(name, Excluded())
        steps = by_criterion(keys.where, excluded.ineligible)
        steps |= {no_label: excluded.unlabelled, TEST: test[name], VALIDATION: validation[name]}
        flows[name] = Flow(steps, used[name], incomplete=incomplete[name])
    return flows if len(flows) <= _MAX_LISTED else {"": combined(flows.values())}


def _is_incomplete(x: np.ndarray) -> np.ndarray:
    return np.isnan(x.sum(axis=1))


def _by_device(examples: Examples) -> Counter[str]:
    if examples.device is None:
        return Counter({"": len(examples.y)})
    names, counts = np.unique(examples.device, return_counts=True)
    return Counter(dict(zip(names.tolist(), counts.tolist(), strict=True)))


class SummaryFlows(Mapping[str, Flow]):
    """The flows that the summaries of tables give. They are read when asked for, since a site may join late."""

    def __init__(self, summaries: Callable[[], Mapping[str, Summary]], keys: DataConfig, no_label: str) -> None:
        self._summaries, self._keys, self._no_label = summaries, keys, no_label

    def __iter__(self) -> Iterator[str]:
        summaries = list(self._summaries().items())
        return (name for name, file in summaries if file.table or (file.text_column and not file.form))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Flow:
        file = self._summaries()[name]
        held_out = file.examples - file.training_examples
        test = held_out if file.validation_examples is None else max(0, held_out - file.validation_examples)
        steps = by_criterion(self._keys.where, file.ineligible)
        steps |= {self._no_label: file.unlabelled, TEST: test, VALIDATION: held_out - test}
        return Flow(steps, file.training_examples, file.rounding > 1, file.incomplete or 0)
