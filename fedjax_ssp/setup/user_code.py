"""The parts of a run that the user gives as code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.core.interfaces import Aggregator, Channel
from fedjax_ssp.core.method import Method
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.models.objective import Augmentation, Measure
from fedjax_ssp.schedule.pace import Pace, check_pace
from fedjax_ssp.setup.conflicts import conflict_in
from fedjax_ssp.setup.methods import MethodFactory, find_method, with_final_keys
from fedjax_ssp.setup.optimizer import Optimizer
from fedjax_ssp.trainers.protocol import Trainer


class UserCode(NamedTuple):
    """What the user gave from Python in place of config keys."""

    model: Any = None
    loss: Measure | None = None
    optimizer: Optimizer | None = None
    metrics: Mapping[str, Measure] | None = None
    params: Any = None
    augment: Augmentation | None = None
    method: MethodFactory | None = None
    trainers: Sequence[Trainer] | Callable[..., Trainer] | None = None

    def has_loss(self, config: Config) -> bool:
        return bool(self.loss or config.model.loss)

    def method_factory(self, config: Config) -> MethodFactory:
        return with_final_keys(self.method) if self.method else find_method(config.method.name)

    def method_name(self) -> str:
        """Return the name under which a run records the user's `method`."""
        function = getattr(self.method, "func", self.method)
        return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"

    def refuse_wrong_types(self) -> None:
        if self.metrics is not None and not isinstance(self.metrics, Mapping):
            raise InputError(f"metrics: expected a dict of functions by name, but got {type(self.metrics).__name__}")
        functions = {"loss": self.loss, "augment": self.augment, "method": self.method}
        functions |= {f"metrics[{name!r}]": metric for name, metric in (self.metrics or {}).items()}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise InputError(f"{name}: expected a function, but got {type(function).__name__}")
        if not all(isinstance(name, str) for name in self.metrics or ()):
            raise InputError("metrics: each must have a name that is text")

    def refuse_conflicts(self, config: Config, *more: Claim) -> None:
        """Refuse a config whose method, transforms and keys conflict with each other, or with `more`."""
        name = "your method" if self.method else config.method.name
        if message := conflict_in(config, self.method_factory(config)(config.method), name, *more):
            raise InputError(message)

    def pace(self, config: Config) -> Pace:
        """Check the method, and return its pace."""
        name = "method" if self.method else f"method.name: {config.method.name}"
        with as_input_error(f"{name} fails when it is given config.method"):
            method = self.method_factory(config)(config.method)
        if not isinstance(method, Method):
            raise InputError(f"{name} returns {type(method).__name__}, not a fedjax_ssp.Method")
        pace = method.pace
        check_pace(pace)
        for part, kind in (("upload", Channel), ("download", Channel), ("aggregator", Aggregator)):
            value = getattr(method, part)
            if not isinstance(value, kind) and value is not Method._field_defaults[part]:
                raise InputError(f"method: {part} must be a fedjax_ssp.{kind.__name__}")
        if method.sends not in ("change", "weighted change", "model"):
            raise InputError(f'method: sends must be "change", "weighted change" or "model", but is {method.sends!r}')
        if method.accept and pace.judge == "none":
            raise InputError('method: accept needs the two losses, so give Pace(judge="device") or "server"')
        return pace
