"""The keys of `[stop]`, `[eval]`, `[runtime]` and `[checkpoint]`: how long a run lasts, and where it is computed."""
# ruff: noqa: RUF012 (pydantic copies a mutable default)

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.values import (
    NOT_BOOLEAN,
    Count,
    Devices,
    ExtraScores,
    Natural,
    Positive,
    Seconds,
    Share,
    Texts,
    UpToOne,
)

# For keys that change neither what a device computes nor what it discloses.
BOOKKEEPING = Key(in_approval=False, fixed_on_resume=False, binds_device_state=False, compiled="never")
_FOR_NEWTON = Key(accepted_by=("newton",))
_FOR_VALIDATION = Key(accepted_by=("newton", "evaluate"), newton_only=True, added_later=True)
_FOR_ANY_ANALYSIS = Key(accepted_by=("newton", "describe", "evaluate"))
# For keys of `[runtime]`. Each says where work is done, and only the first kind can change a run's results.
_FIXED_PLACEMENT = Key(in_approval=False)
_FREE_PLACEMENT = Key(in_approval=False, fixed_on_resume=False)


class Goal(NamedTuple):
    """A value that a column of the metrics should reach. Only the loss is better when it is lower."""

    score: str
    value: float

    def shortfall(self, row: Mapping[str, Any]) -> float:
        """Return how far a row of the metrics is from the goal. It is zero or less once the goal is met."""
        current = row.get(self.score)
        if current is None or math.isnan(current):
            return math.inf
        return current - self.value if self.score == "loss" else self.value - current

    def is_met(self, row: Mapping[str, Any]) -> bool:
        return self.shortfall(row) <= 0


class StopConfig(Section):
    """When to stop. The first limit that is reached ends the run. If none is given, a run on a table stops when its
    validation loss no longer improves, and any other run has 1,000 updates."""

    every_key = BOOKKEEPING

    time: Annotated[Seconds | None, _FOR_NEWTON] = None
    """Stop after this many seconds. In the simulator, these are virtual seconds."""
    updates: Annotated[Count | None, _FOR_NEWTON] = None
    """Stop when the server has applied this many regular updates."""
    patience: Annotated[Natural | None, Key(added_later=True, accepted_by=("newton",))] = None
    """Stop when the validation loss has not improved for this many updates, nor in the second half of the run. It needs
    the best model to be kept; see eval.keep. 0 is off. Default for a table with no other limit: 20 for each device at
    work, and at least 100."""
    accuracy: UpToOne | None = None
    """Stop when an evaluation reaches this accuracy, from 0 to 1."""
    auc: UpToOne | None = None
    """Stop at this area under the ROC curve."""
    pr_auc: UpToOne | None = None
    """Stop at this average precision."""
    f1: UpToOne | None = None
    """Stop at this F1 score."""
    precision: UpToOne | None = None
    """Stop at this precision."""
    recall: UpToOne | None = None
    """Stop at this recall."""
    balanced_accuracy: UpToOne | None = None
    """Stop at this balanced accuracy, which is the mean of the classes' recalls."""
    r2: UpToOne | None = None
    """Stop when a regression explains this share of its target's variance."""
    c_index: UpToOne | None = None
    """For survival analysis, stop at this concordance index (Harrell's C)."""
    loss: Annotated[float, NOT_BOOLEAN] | None = None
    """Stop when the loss is this low."""
    metrics: Annotated[dict[str, Annotated[float, NOT_BOOLEAN]], Key(added_later=True)] = {}
    """Stop when one of your own metrics is at least this high, such as {dice = 0.85}."""

    def key_of(self, score: str) -> str:
        """Return the key that sets this goal."""
        return "stop.metrics" if score in self.metrics else f"stop.{score}"

    def goals(self) -> list[Goal]:
        """Return the limits that are scores."""
        scores = self.model_dump(exclude={"time", "updates", "patience", "metrics"}, exclude_none=True) | self.metrics
        return [Goal(score, value) for score, value in scores.items()]


class EvalConfig(Section):
    """Evaluation of the global model."""

    every_key = Key(binds_device_state=False, compiled="never")

    every: Annotated[Seconds | None, BOOKKEEPING, _FOR_NEWTON] = None
    """The virtual seconds between evaluations. Default: the time of the slowest device's job."""
    split: Literal["test", "validation"] = "test"
    """The examples to evaluate on."""
    keep: Literal["last", "best", "auto"] = "last"
    """Which model to save. best is the model with the lowest loss on the validation split. auto means best for tables
    if the other keys allow it, and otherwise last."""
    scores: ExtraScores = []
    """More scores for metrics.csv, each computed over the whole test split. A table with two classes always has auc."""
    threshold: Annotated[Share | None, _FOR_VALIDATION] = None
    """In evaluate and under newton, the risk from which a row counts as positive, for sensitivity and specificity."""
    leave_site_out: Annotated[bool, Key(accepted_by=("newton",), newton_only=True, added_later=True)] = False
    """Under newton, also fit the model without each site in turn, and score it on that site."""
    max_folds: Annotated[Devices | None, Key(accepted_by=("newton",), newton_only=True, added_later=True)] = None
    """The most sites that eval.leave_site_out may leave out in turn. An approval's limits on questions grow with it.
    Default: the number of sites."""
    tensorboard: Annotated[bool, BOOKKEEPING] = False
    """Also write the metrics for TensorBoard."""


class RuntimeConfig(Section):
    """Where and how the work is computed."""

    every_key = Key(binds_device_state=False, accepted_by=("newton", "describe"))

    engine: Annotated[Literal["simulator", "ray", "threads", "sites"], _FIXED_PLACEMENT] = "simulator"
    """What runs the devices. simulator uses a virtual clock. On the real clock, ray runs each device as a process, and
    threads runs each as a thread of this process. The serve command sets sites."""
    min_sites: Annotated[Devices | None, _FREE_PLACEMENT, _FOR_ANY_ANALYSIS] = None
    """serve starts once this many sites have joined, and the others may join later. Default: all invited sites."""
    sites: Annotated[Texts, _FREE_PLACEMENT, _FOR_ANY_ANALYSIS, Key(sent=False)] = []
    """The only sites that take part, in a served or a local study. Default: all, except that a served evaluate skips
    the sites that trained the model."""
    address: Annotated[str | None, _FREE_PLACEMENT, Key(sent=False, simulated=True)] = None
    """The HOST:PORT of an existing Ray cluster. Without it, Ray starts on this machine."""
    timeout: Annotated[Positive, Field(le=1e12), _FREE_PLACEMENT, _FOR_ANY_ANALYSIS] = 60.0
    """A real device that is overdue by this many seconds counts as gone."""
    module_folder: Annotated[str | None, _FREE_PLACEMENT, Key(holds="path", sent=False)] = None
    """A further folder in which to look for your own package.module. Default: the config file's folder."""
    executor: Annotated[Literal["mesh", "offload", "serial"], _FIXED_PLACEMENT] = "mesh"
    """How the simulator computes jobs. mesh keeps all devices on the accelerators. offload keeps them on the host
    between their jobs, and is chosen for you if mesh would not fit. serial is the plain reference implementation."""
    accelerators_per_device: Annotated[Count, Field(le=4096), _FIXED_PLACEMENT] = 1
    """Shard each device's weights and optimiser state over this many accelerators. If you pass weights that are already
    sharded, they set it."""
    block_width: Annotated[Annotated[Count, Field(le=4096)] | None, _FREE_PLACEMENT] = None
    """The number of jobs that one accelerator computes side by side. Default: 1 on a CPU, and elsewhere 16 if they fit
    in memory."""
    memory_mb: Annotated[Annotated[Positive, Field(le=1e12)] | None, _FREE_PLACEMENT, Key(added_later=True)] = None
    """The megabytes of one accelerator into which a simulation is fitted. Default: all that JAX may use, and no limit
    on a CPU."""
    data_memory_mb: Annotated[Annotated[Positive, Field(le=1e12)] | None, _FREE_PLACEMENT] = None
    """The megabytes of training data to keep on one accelerator. Larger data is fed from the host. Default: half the
    accelerator's memory."""


class CheckpointConfig(Section):
    """Checkpoints, from which a run can be resumed."""

    every_key = BOOKKEEPING

    every: Annotated[Positive, _FOR_NEWTON] = 60.0
    """The wall-clock seconds between checkpoints."""
