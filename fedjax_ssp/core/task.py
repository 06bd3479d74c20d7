"""All that decides a run's arithmetic."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax

from fedjax_ssp.config import Config, MethodConfig, flatten
from fedjax_ssp.core.convolution import with_matrix_convolutions
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.optimizers import find_optimizer, make_optimizer, make_schedule
from fedjax_ssp.core.randomness import Bits, secret_bits, seeded_bits
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods import MethodFactory
from fedjax_ssp.methods.nowait_ssp import ExtraWork, extra_work
from fedjax_ssp.models.network import Variables
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.schedule.pace import HoldTiming, Pace
from fedjax_ssp.schedule.workload import slots_of, sum_rule
from fedjax_ssp.transforms.averaging import Averaging
from fedjax_ssp.transforms.compression import upload_channel
from fedjax_ssp.transforms.eden import UNBIASED_ROTATIONS
from fedjax_ssp.transforms.privacy.accounting import Mechanism, Spending
from fedjax_ssp.transforms.privacy.device_level import with_device_privacy
from fedjax_ssp.transforms.privacy.dp_sgd import Sampling
from fedjax_ssp.transforms.robust import robust_aggregator
from fedjax_ssp.transforms.secure_aggregation import FixedPoint

_METHOD_RATES = ("server_learning_rate", "server_momentum", "extra_scale", "mixing", "proximal", "buffer", "clip")
_NOT_COMPILED: tuple[str, ...] = (
    "fleet.",
    "stop.",
    "eval.",
    "checkpoint.",
    "compare.",
    "local.steps",
    "faults.devices",
)
_NOT_COMPILED += ("privacy.epsilon", "privacy.delta", "privacy.noise", "privacy.steps")
# Streams of the seed that no device's jobs use.
_ROUNDING, _NOISE = 2**31 - 1, 2**31 - 2
_ONLY_ON_OR_OFF = ("clip", "average", "offer_every")

Optimizer: TypeAlias = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]


class Constants(NamedTuple):
    """Arguments of the compiled programs and not part of them, so that other seeds and rates reuse the programs."""

    seed: Any
    learning_rate: Any
    method_rates: Any
    frozen: PyTree
    faulty: Any = None  # for each device, if any is
    noise: Any = None  # for each device, under differential privacy
    sampling: Sampling | None = None


@dataclass(frozen=True)
class Task:
    config: Config
    objective: Objective
    start: Variables
    make_method: MethodFactory
    pace: Pace
    own_optimizer: Optimizer | None = None
    momentum: float = 0.0  # of the local optimiser
    format_1_messages: bool = False  # such a run goes on sending float32, and is charged whole models
    faulty: tuple[int, ...] = ()
    mechanisms: Sequence[Mechanism] = ()  # of each device's privacy; a site knows only its own
    spent_at_start: Spending = field(default_factory=dict)
    sampling: Sampling | None = None
    sends_extra_work: bool = True  # whether the method's `send` does that itself
    compiled: Reuse = field(default_factory=Reuse)  # shared by recipes with one `program_key`

    @property
    def has_statistics(self) -> bool:
        return bool(jax.tree.leaves(self.start.stats))

    @property
    def takes_extra_steps(self) -> bool:
        return self.pace.max_extra_steps > 0

    @property
    def saves_up_extra_work(self) -> bool:
        return self.takes_extra_steps and not self.config.method.offer_every

    def _method_rates(self) -> dict[str, float]:
        return self.config.method.model_dump(include=set(_METHOD_RATES), exclude_none=True)

    def constants(self) -> Constants:
        rates = np.array(list(self._method_rates().values()), np.float32)
        faulty = np.isin(np.arange(self.config.data.devices or 1), self.faulty) if self.faulty else None
        seed, rate = np.uint32(self.config.seed), np.float32(self.config.local.learning_rate)
        # Until the noise is known, a step that would lack it is NaN.
        noise = (
            np.array([one.noise for one in self.mechanisms] or [np.nan], np.float32)
            if self.config.privacy.level
            else None
        )
        return Constants(seed, rate, rates, self.start.frozen, faulty, noise, self.sampling)

    @property
    def bits(self) -> Bits:
        return secret_bits if self.config.is_served else seeded_bits

    def fixed_point(self) -> FixedPoint | None:
        privacy, rule = self.config.privacy, sum_rule(self.config, self.pace, self.config.data.devices or 1)
        if not (rule and privacy.secure_sum):
            return None
        # No value of a clipped update is above the clip, and a narrower range leaves less to round.
        is_clipped = privacy.level == "device" and not self.objective.encoding.is_format_2
        limit = min(privacy.secure_range, privacy.clip) if is_clipped else privacy.secure_range
        return FixedPoint(self.start.params, limit, rule.largest)

    def averaging(self) -> Averaging:
        return Averaging(float(self.config.method.average))

    def program_key(self) -> str:
        """On one data set, recipes from configs with the same key compile to the same programs."""
        config, encoding = self.config, self.objective.encoding
        free = [*_NOT_COMPILED, *(f"method.{name}" for name in self._method_rates())]
        free += [] if config.local.schedule else ["local.learning_rate"]
        # The user's own code may bake in anything that it is given.
        free += [] if ":" in config.model.name else ["seed"]
        if ":" not in config.method.name:
            free += [f"method.{name}" for name in ("threshold", "max_extra_steps", "step_range", *_ONLY_ON_OR_OFF)]
        keys = {key: value for key, value in flatten(config).items() if not key.startswith(tuple(free))}
        scaling = encoding.finishes_pixels and encoding.mean, encoding.target_mean, encoding.target_deviation
        # Another seed holds out other rows, and may so meet other categories and counts.
        from_rows = [column.width for column in encoding.table or ()], encoding.class_weights
        switches = [bool(getattr(config.method, name)) for name in _ONLY_ON_OR_OFF], bool(self.faulty), self._votes()
        kinds = self.takes_extra_steps, self.format_1_messages, (fixed := self.fixed_point()) and fixed.largest_group
        return repr((keys, kinds, switches, encoding.classes, encoding.is_format_2, scaling, from_rows))

    def _votes(self) -> int | None:
        """The updates that a median has room for. Where devices come and go, a round may have more than its slots."""
        config, devices = self.config, self.config.data.devices or 1
        if config.method.aggregator == "mean":
            return None
        return self.pace.buffer or min(devices, 2 * slots_of(config, self.pace, devices))

    def _method_config(self, constants: Constants | None) -> MethodConfig:
        rates = {} if constants is None else dict(zip(self._method_rates(), constants.method_rates, strict=True))
        return self.config.method.model_copy(update=rates)

    def method(self, constants: Constants | None = None) -> Method:
        """With the channel and the aggregator that the config names."""
        method, keys, model = self.make_method(self._method_config(constants)), self.config.method, self.start.params
        if votes := self._votes():
            trim = keys.trim if keys.aggregator == "trimmed_mean" else None
            method = method._replace(aggregator=robust_aggregator(model, trim, votes, by_share=self.pace.rounds))
        rotations = 1 if self.objective.encoding.is_format_2 else UNBIASED_ROTATIONS
        method = method._replace(upload=upload_channel(self.config.compression, model, rotations) or method.upload)
        return self._with_private_sums(method, constants)

    def _with_private_sums(self, method: Method, constants: Constants | None) -> Method:
        privacy, fixed = self.config.privacy, self.fixed_point()
        if not (fixed or privacy.level == "device"):
            return method
        constants = constants or self.constants()
        rounding, noise = (jax.random.fold_in(jax.random.key(constants.seed), stream) for stream in (_ROUNDING, _NOISE))
        if fixed:
            method = method._replace(aggregator=fixed.aggregator(rounding))
        if privacy.level == "device":
            room, model = fixed.rounding_error() if fixed else 0.0, self.start.params
            method = with_device_privacy(method, model, privacy.clip, room, constants.noise[0], self.bits, noise)
        return method

    def clip(self, constants: Constants) -> Any:
        return self._method_config(constants).clip

    def extra_work(self, constants: Constants | None = None) -> ExtraWork:
        keys, batch_size = self._method_config(constants), self.config.local.batch_size
        if self.config.privacy.level == "example":  # a comparison draws its sample as a step does
            keys = keys.model_copy(update={"judge_examples": batch_size})
        return extra_work(self.method(constants), keys, batch_size)

    def hold_timing(self) -> HoldTiming:
        return self.extra_work().timing

    def effective_steps(self, steps: Any) -> Any:
        """As many plain steps as would go as far as these do with momentum."""
        momentum = self.momentum
        return (steps - momentum * (1 - momentum ** (1.0 * steps)) / (1 - momentum)) / (1 - momentum)

    def optimizer(self, constants: Constants, updates: Any) -> optax.GradientTransformation:
        """The optimiser of a job that starts when the server has applied `updates`."""
        local, rate = self.config.local, constants.learning_rate
        if local.schedule:
            rate = make_schedule("local.schedule", local.schedule, local.learning_rate, local.schedule_options)(updates)
        if not local.weight_decay:
            return self.plain_optimizer(rate)
        if self.optimizer_takes_decay:  # a chain either way, since a checkpoint names the state by its place
            return optax.chain(optax.identity(), self.plain_optimizer(rate, weight_decay=local.weight_decay))
        return optax.chain(optax.add_decayed_weights(local.weight_decay), self.plain_optimizer(rate))

    def plain_optimizer(self, rate: Any, **options: Any) -> optax.GradientTransformation:
        local, own = self.config.local, self.own_optimizer
        if own is None:
            return make_optimizer("local.optimizer", local.optimizer, rate, local.optimizer_options | options)
        return own(rate, **options) if callable(own) else own

    @property
    def optimizer_takes_decay(self) -> bool:
        factory = self.own_optimizer or find_optimizer("local.optimizer", self.config.local.optimizer)
        return callable(factory) and "weight_decay" in inspect.signature(factory).parameters

    def batch_size(self, examples: int) -> int:
        """A mask cannot hide padding from BatchNorm, so there a small device gets a batch of its own size."""
        return min(examples, self.config.local.batch_size) if self.has_statistics else self.config.local.batch_size

    def tuned_for(self, platform: str) -> "Task":
        if platform != "cpu":
            return self
        return replace(self, objective=replace(self.objective, apply=with_matrix_convolutions(self.objective.apply)))
