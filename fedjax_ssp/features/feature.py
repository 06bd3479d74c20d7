"""What a feature is on the host: all that follows from its keys. The methods that it leaves out do nothing."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fedjax_ssp.config import Config, MethodConfig
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.shapes import Shapes
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import MessageBytes, SumRule
from fedjax_ssp.simulate.executor import Executor

Summary = Mapping[str, Any]  # of a run
Rows = Iterable[tuple[str, str]]
Use = Literal["describe", "newton", "evaluate", "replay"]  # beside training


class Setting(NamedTuple):
    """What the transforms are made for. Conflicts are found before the model is known, when only `keys` is given."""

    keys: MethodConfig  # whose rates may be traced
    model: PyTree = None
    seed: Any = 0
    by_device: dict[str, Any] = {}
    classes: int = 0
    rules: Rules = Rules()


class OwnDevice(NamedTuple):
    """All that a real device knows of the fleet."""

    number: int
    training: Examples
    disclosed_size: int
    rules: Rules
    is_picked: bool  # by the coordinator's plan for this feature


class Forecast(NamedTuple):
    """A row for each device, which the command `plan` shows beside the timing."""

    name: str  # in the `attrs` of the table that `fs.plan` returns
    title: str
    headings: Mapping[str, str]  # of the columns after `device`; the last one orders the devices
    rows: list[dict[str, Any]]


class Plan:
    """What a feature has settled for the devices of one run."""

    tables: Mapping[str, Any] = {}  # with a row for each device; they become `Setting.by_device`
    picked: Collection[int] = ()
    caps: Sequence[int] | None = None  # of each device's budget
    stop = "budget"  # the reason why the run ends, once those are spent

    def run_parts(self, clock: Lifecycle, executor: Executor) -> list[RunPart]:
        return []

    def forecasts(self, names: Sequence[str | int], sizes: Sequence[int]) -> list[Forecast]:
        return []


class Feature:
    name: str
    rates: Sequence[str] = ()  # keys of `[method]` that are arguments of the compiled programs
    switches: Sequence[str] = ()  # those of which a program knows only whether they are on
    tabled_keys: Sequence[str] = ()  # whose values reach the programs through the plan's tables
    exact_keys: Sequence[str] = ()  # that an exact fit takes too
    off: Mapping[str, Any] = {}  # values for training in one place
    spans: Mapping[str, int] = {}  # keys in seconds, each with how many of the slowest job its "auto" means
    unsent_keys: Sequence[str] = ()  # that change nothing of what a device keeps or sends
    stops: Mapping[str, str] = {}  # its reasons to end a run, in words
    failures: Mapping[str, str] = {}  # those that leave no sound result
    device_columns: Mapping[str, str] = {}  # of `by_device.csv`, each with a title for a table of it alone

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterable[Transform]:
        return ()

    def claims(self, config: Config) -> Iterable[Claim]:
        """Beside those of its transforms."""
        return ()

    def refuse(self, config: Config, pace: Pace, setting: Setting) -> None:
        """Raise an `InputError` for numbers that cannot work."""

    def refuse_use(self, config: Config, use: Use) -> None:
        """Raise an `InputError` if it cannot be had beside this."""

    def for_any_method(self, config: Config) -> Mapping[str, Any]:
        """Values of its keys that no method rules out."""
        return {}

    def overrides(self, config: Config) -> Mapping[str, Any]:
        """Values that the other features' transforms are given for keys of `[method]`."""
        return {}

    def remark_on_real_devices(self, config: Config) -> None:
        """Warn of what is meant for experiments, where the devices have files of their own."""

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        """Return, for each key that can be idle, whether it would have no effect under this config, and why."""
        return {}

    def compiled_in(self, config: Config, pace: Pace) -> Any:
        """What the programs hold that does not show in the keys."""

    def with_disclosed_sizes(self, config: Config, data: FederatedData) -> FederatedData:
        """With the sizes that the devices would tell."""
        return data

    def plan(self, config: Config, names: Sequence[str | int], data: FederatedData) -> Plan:
        return Plan()

    def own_plan(self, config: Config, device: OwnDevice) -> Plan:
        return Plan()

    def message_bytes(self, config: Config, sent: MessageBytes, shapes: Shapes) -> MessageBytes:
        return sent

    def sum_rule(self, config: Config, pace: Pace, devices: int) -> SumRule | None:
        return None

    def charges_steps(self, config: Config) -> bool:
        """Whether each step counts against a device's cap. Otherwise each update does."""
        return False

    def summary_rows(self, summary: Summary) -> Rows:
        return ()

    def why_no_scores(self, summary: Summary) -> str | None:
        """For a run that has none."""
        return None

    def marked_devices(self, summary: Summary) -> Mapping[str | int, str]:
        """Those that a report sets apart, each with a word."""
        return {}
