"""Every key, with its type, limits and default. The docstrings are also the help of the flags."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator
from pydantic_core import to_jsonable_python

MAX_DEVICES = 1_000_000


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_in_a_file(table: Any) -> Any:
    """So that `config.toml` repeats the run."""
    try:
        plain = to_jsonable_python(table, fallback=lambda array: array.tolist())
        tomli_w.dumps({"table": plain})
    except (AttributeError, TypeError, ValueError):
        raise ValueError("should hold only numbers, text, booleans, lists and tables") from None
    return plain


def _as_texts(given: Any) -> Any:
    """`positive = 1` and `positive = [1]` mean `["1"]`."""
    several = given if isinstance(given, list | tuple | set | range) or getattr(given, "ndim", 0) > 0 else [given]
    return [str(one) if isinstance(one, int | float) or hasattr(one, "dtype") else one for one in several]


def _as_texts_by_name(table: Any) -> Any:
    return {str(name): _as_texts(given) for name, given in table.items()} if isinstance(table, Mapping) else table


def _as_missing_codes(given: Any) -> Any:
    """Check the list or the table alone, so that a mistake gets one message and not one for each form."""
    if given is None:
        return None
    if isinstance(given, Mapping) and not given:  # which the flag's `[]` also becomes
        return []
    form = TextsByName if isinstance(given, Mapping) else Texts
    return TypeAdapter(form).validate_python(given)


def _joined(names: Any) -> Any:
    return ",".join(map(str, names)) if isinstance(names, list | tuple) else names


def _with_text_keys(table: Any) -> Any:
    return {str(key): value for key, value in table.items()} if isinstance(table, dict) else table


def _with_text_values(table: Any) -> Any:
    return (
        {str(key): _as_texts(value)[0] for key, value in table.items() if value != []}
        if isinstance(table, dict)
        else table
    )


Score = Literal["auc", "pr_auc", "f1", "precision", "recall", "balanced_accuracy", "r2", "c_index"]
Texts = Annotated[list[str], BeforeValidator(_as_texts)]
TextsByName = Annotated[dict[str, list[str]], BeforeValidator(_as_texts_by_name)]
Options = Annotated[dict[str, Any], BeforeValidator(_as_in_a_file)]
_Number = BeforeValidator(_refuse_boolean)
Count = Annotated[int, Field(ge=1, le=10**9), _Number]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1), _Number]
Devices = Annotated[int, Field(ge=1, le=MAX_DEVICES), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Share = Annotated[float, Field(ge=0, lt=1), _Number]
UpToOne = Annotated[Positive, Field(le=1)]
Million = Annotated[int, Field(ge=1, le=10**6), _Number]
Widths = Annotated[
    list[Count], Field(max_length=1000), BeforeValidator(lambda one: [one] if isinstance(one, int) else one)
]
PrivateClip = Annotated[float, Field(ge=1e-6, le=1e9), _Number]  # far from where float32 loses a square
Mbps = Annotated[float, Field(ge=1e-9), _Number]
Seconds = Annotated[float, Field(ge=1e-9, le=1e12), _Number]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class DataConfig(Section):
    """The examples, and how they are spread over the devices."""

    source: str = "digits"
    """digits, fashion_mnist, shakespeare, tfds:NAME, or a path: tables, .npz, LEAF, text, chats, tokens or images."""
    test: str | None = None
    """Test examples of their own, in the form of data.source. Default: its test part, else data.test_share."""
    devices: Devices | None = None
    """Number of devices. Default: what the data or the fleet table names, else 20, or fewer for under 100 people."""
    partition: Literal["iid", "dirichlet", "labels", "by_speed"] = "iid"
    """How data that names no devices is split."""
    alpha: Positive = 0.5
    """Concentration of the dirichlet partition; lower is more skewed."""
    labels_per_device: Count = 2
    """Labels on each device under the labels partition."""
    label_column: str = "label"
    """The label's column in a table, or its feature in a TFDS set."""
    device_column: str | None = None
    """The device's column or TFDS feature. Default: a table's column called device, if there is one."""
    group_column: str | None = None
    """The column whose equal values are one person, or none for independent rows or images. Default: a repeated id."""
    missing: Annotated[list[str] | dict[str, list[str]] | None, BeforeValidator(_as_missing_codes)] = None
    """Codes that mean a missing value, as 999, or by column, as age=999. [] says that extreme values are real."""
    accept_differences: Texts = []
    """Columns in which sites may differ widely."""
    features: Texts = []
    """The only columns of a table that are features. Default: all but the label, ids and dates."""
    ignore_columns: list[str] = []
    """Columns of a table that are not features."""
    columns: Texts = []
    """The names of all the columns, in order, for tables with no header."""
    categories: Texts = []
    """Columns that are categories though they hold numbers, or look like ids."""
    levels: TextsByName = {}
    """A category's levels in order, as smoking=never,former,current. The first is the reference."""
    bins: Annotated[Natural, Field(le=256)] = 0
    """Each numeric column becomes up to so many ramps between its quantiles, so that its effect can bend. 0 is off."""
    time_column: str | None = None
    """For survival: the time to the event, or to the end of the follow-up."""
    text_column: str | None = None
    """The column that model.pretrained reads, or the field of a .jsonl with its documents."""
    max_tokens: Annotated[Count, Field(ge=3, le=2**16)] = 64
    """The context. Plain text is packed into windows this long, and a chat or a cell is cut or padded to it."""
    max_test_windows: Count = 4096
    """The most windows of packed text that are held out and evaluated."""
    tokenizer: str | None = None
    """A model's hub name or folder, for its tokenizer alone. Default: that of model.pretrained, else characters."""
    token_type: Literal["uint16", "uint32", "uint64"] | None = None
    """Of the ids in a .bin file; uint64 reads int64 too. Default: uint16, or uint32 for a larger vocabulary."""
    image_size: Annotated[Count, Field(le=4096)] = 32
    """Image files are brought to this many pixels a side. A pretrained model has its own size."""
    input_feature: Annotated[str | None, BeforeValidator(_joined)] = None
    """The input's features in a TFDS set, as a,b. Default: its supervised input, else all the others."""
    task: Literal["auto", "classification", "regression", "survival", "next_token"] = "auto"
    """auto: text and whole numbers are classes, other numbers targets, and a language model takes next_token."""
    positive: Texts = []
    """These labels are the positive class, or for survival the event, and all others are not."""
    class_weights: Annotated[Literal["balanced"] | dict[str, Positive] | None, BeforeValidator(_with_text_keys)] = None
    """balanced, or the weights of some labels in the training loss, as ill=5."""
    test_share: Share = 0.2
    """Share of each device's examples held out for testing, where the data has no test part. Under newton, 0."""
    validation_share: Share | None = None
    """Share of each device's training examples held out to validate on. Default: 0.1 for eval.keep, else 0.05 or 0."""
    standardise: bool | None = None
    """Give each feature or channel, and a regression's target, mean 0 and deviation 1. Default: for tables only."""
    pixels: bool | None = None
    """Whether inputs are pixels, which are divided by 255. Default: if their shape and range are those of images."""
    pool: Count = 1
    """Average images over squares of this many pixels a side."""
    augment: list[str] = []
    """Applied in order to each training image and its mask: crop, flip, or package.module:function."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.task == "survival" and not self.time_column:
            raise ValueError("survival needs the times, in data.time_column")
        if self.time_column and self.task not in ("auto", "survival"):
            raise ValueError(f"data.time_column is for survival, but data.task is {self.task}")
        if self.bins == 1:
            raise ValueError("data.bins must be 2 or more, or 0 for none")
        return self


class ModelConfig(Section):
    """The model and its loss."""

    name: str = "mlp"
    """linear, mlp, lenet, resnet, transformer, vit, char_transformer, or package.module:factory."""
    hidden: Widths = [200, 200]
    """Hidden widths of the mlp."""
    depth: Annotated[Count, Field(le=2000)] | None = None
    """Layers of the resnet (6n + 2, default 20), or blocks of the transformer, vit (4) or char_transformer (2)."""
    width: Count | None = None
    """First channels of the resnet (default 16), or width of the transformer, vit (128) or char_transformer (64)."""
    heads: Count | None = None
    """Attention heads of the transformer or vit. Default: one for each 32 of the width."""
    rematerialise: bool = False
    """A decoder or ViT computes each block again for its gradient: a third more work, in far less memory."""
    norm: Literal["batch", "group"] = "group"
    """Normalisation in the resnet."""
    options: Options = {}
    """Keyword arguments of your own factory."""
    loss: str | None = None
    """package.module:function of (outputs, labels). Default: cross-entropy, or squared error for regression."""
    metrics: list[str] = []
    """More package.module:function of (outputs, labels), each a column of metrics.csv."""
    frozen: list[str] = []
    """Patterns of parameter paths that are not trained, such as Dense_0/*."""
    trainable: list[str] = []
    """Patterns of the only parameter paths that are trained, such as *lora*. model.frozen wins."""
    personal: list[str] = []
    """Patterns of parameter paths that each device trains for itself, and never sends, such as head/*."""
    pretrained: str | None = None
    """A Llama, Qwen, ViT, DINOv2, BERT or GPT-2 model, by its folder or hub name. NAME@REVISION pins a hub model."""
    tuning: Literal["lora", "lora_both", "full"] = "lora"
    """lora trains one factor of each adapter, so that means are exact; lora_both trains two; full, all weights."""
    lora_targets: Texts = []
    """The layers that get adapters, by the ends of their names, as down_proj. Default: the query and the value."""
    lora_rank: Annotated[Natural, Field(le=1024)] = 4
    """Rank of the pretrained model's adapters; 0 trains the head alone."""
    start_from: str | None = None
    """A run folder whose final model gives the first parameters."""
    family: str | None = None
    """Under newton, the kind of regression, such as logistic or poisson. Default: chosen from the label."""
    ridge: NonNegative | None = None
    """Under newton, the penalty on the coefficients: 1 / C of scikit-learn. Default: 0, or 1 with data.bins."""
    reference: Annotated[dict[str, str], BeforeValidator(_with_text_values)] = {}
    """Under newton, the level with which a column's others are compared, as ward=heart. Default: the first."""
    missing_values: Literal["drop", "mark"] | None = None
    """Under newton, drop leaves out a row that has any, and mark gives them a term. Default: mark with data.bins."""


class FleetConfig(Section):
    """The devices' speeds, links and hours."""

    table: str | None = None
    """CSV of measured devices. Without it, the keys below describe a synthetic fleet."""
    availability: str | None = None
    """CSV of the intervals in which devices are online."""
    distribution: Literal["geometric", "lognormal", "two_tier"] = "geometric"
    """How a synthetic fleet's step times lie between the fastest and the slowest."""
    spread: Annotated[float, Field(ge=1, le=1e6), _Number] = 20.0
    """Slowest over fastest step time."""
    slowest_step_seconds: Seconds = 0.2
    """Step time of the slowest device."""
    slow_share: Annotated[Share, Field(gt=0)] = 0.2
    """Share of slow devices in a two_tier fleet."""
    download_mbps: Mbps | None = None
    """Download speed of a synthetic fleet, in 10^6 bit/s. Default: instant."""
    upload_mbps: Mbps | None = None
    """Upload speed of a synthetic fleet, in 10^6 bit/s. Default: instant."""
    latency_seconds: Annotated[NonNegative, Field(le=1e12)] = 0.0
    """Added to each transfer of a synthetic fleet."""
    server_mbps: Mbps | None = None
    """Speed of the server's own link, each way, for which transfers queue. Default: no limit."""
    jitter: Annotated[NonNegative, Field(le=5)] = 0.0
    """Sigma of a log-normal factor on each job's step time."""
    concurrency: Devices | None = None
    """Devices at work at once. Default: all."""
    turn: Count | None = None
    """Iterations before a device gives up its slot. Default: 10 for the methods with a gate, else 1."""


class LocalConfig(Section):
    """Training on a device. Both DiLoCos, the decoders and the ViTs default to adamw at 0.001, with keep_state."""

    steps: Million | None = None
    """Steps in a regular job. Default: 5."""
    epochs: Million | None = None
    """Passes over the device's examples in a regular job, in place of steps."""
    batch_size: Annotated[Count, Field(le=2**20)] = 32
    """Examples in a step. A device with fewer uses all of its own."""
    micro_batch: Count | None = None
    """Examples that go through the model at once; a step's gradient is accumulated over them. Default: the batch."""
    optimizer: str = "sgd"
    """Any optax optimiser by name."""
    optimizer_options: Options = {}
    """Its keyword arguments, such as momentum."""
    learning_rate: Positive = 0.1
    """The optimiser's rate, or the schedule's first or peak value."""
    weight_decay: NonNegative = 0.0
    """The optimiser's own, where it has one, as adamw does. Else this multiple of the weights joins each gradient."""
    clip: NonNegative = 0.0
    """Each step's gradient is scaled down to this norm. 0 is off."""
    keep_state: bool = False
    """The optimiser's state lasts from job to job, on each device."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of a step's matrix products and convolutions. Weights, sums, comparisons and scores stay as they are."""
    schedule: str | None = None
    """Any optax schedule by name. It counts the server's updates, and moves towards the next at every step."""
    schedule_options: Options = {}
    """Its keyword arguments, such as decay_steps."""

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give local.steps or local.epochs, not both")
        return self


class MethodConfig(Section):
    """The federated method. nowait_plus, diloco, async_diloco, fedcompass and fadas have some defaults of their own."""

    name: str = "nowait_plus"
    """A built-in method or package.module:factory. newton fits a linear, logistic or Cox regression exactly."""
    threshold: Count = 2
    """The lead at which a device is held at the gate; 1 is lockstep."""
    server_learning_rate: NonNegative = 1.0
    """Factor on what the server applies. Left out under adam, adamw, yogi or adagrad on the server, it is 0.01."""
    server_momentum: Share | None = None
    """Momentum on the server, over about a round, in the no-wait methods, ssp, asp, fedcompass and both DiLoCos."""
    clip: NonNegative = 0.0
    """The server scales an update down to this multiple of the median size. 0 is off."""
    allowance: NonNegative = 0.0
    """Between two regular updates, a device's extra jobs may add up to this multiple of the median total. 0 is off."""
    orthogonalise: NonNegative = 0.0
    """The server evens out the singular values of each matrix that it adds, and scales it by this. 0 is off."""
    quorum: Annotated[Positive, Field(le=1000)] = 0.25
    """The shares that the server gathers before it orthogonalises. A round or a buffer goes at once."""
    whiten: Annotated[float, Field(ge=1, le=1000), _Number] = 1.0
    """An orthogonalised step grows by up to this factor along the inputs that its layer seldom sees. 1 is off."""
    balance: bool = False
    """For fleets that come and go: a device that is seldom there counts for more when it is."""
    average: Annotated[NonNegative, Field(le=1e12)] | Literal["auto"] = 0.0
    """Evaluate and save a moving average of the model over these seconds; auto is four slowest jobs. 0 is off."""
    aggregator: Literal["mean", "median", "trimmed_mean"] = "mean"
    """How a round or a buffer is combined, coordinate by coordinate."""
    trim: Annotated[Share, Field(lt=0.5)] = 0.2
    """Share of the updates that the trimmed mean drops at each end, and at least one."""
    offer_every: Annotated[Natural, Field(le=10**6)] | Literal["auto"] = 0
    """A held device sends its extra work every so many steps; auto follows the job and the links. 0 saves it up."""
    extra_scale: NonNegative = 1.0
    """Factor on the extra update."""
    max_extra_steps: Natural = 200
    """Most extra steps in one hold."""
    judge: Literal["device", "server", "none"] = "device"
    """Who compares the copy with the latest model."""
    judge_examples: Annotated[Count, Field(le=2**20)] = 64
    """Examples on which a device compares."""
    extra_weight: Literal["share", "whole"] = "share"
    """Whether the extra update is weighted by the device's share of the data."""
    drift_correction: bool = False
    """Steer local steps and comparisons towards the global loss. Doubles the bytes."""
    buffer: Million = 10
    """Arrivals in one server step of fedbuff, ca2fl and fadas."""
    max_delay: Natural = 8
    """The staleness above which fadas limits its rate."""
    step_range: Annotated[Positive, Field(ge=1, le=1000)] = 5.0
    """fedcompass gives a job from local.steps to this many times as many."""
    mixing: Annotated[Positive, Field(le=1)] = 0.3
    """The alpha of fedasync."""
    proximal: NonNegative = 0.01
    """The mu of fedprox."""
    fill_round: bool = False
    """In fednova, each device does as many steps as fit in the slowest one's job."""
    server_optimizer: str = "sgd"
    """Any optax optimiser by name, for the methods that work in rounds."""
    server_optimizer_options: Options = {}
    """Its keyword arguments, such as momentum. Left out under adam, they are b2 = 0.99 and eps = 1e-3."""
    over_selection: Annotated[NonNegative, Field(le=100)] = 0.0
    """A round starts this share more devices than it waits for."""
    deadline: Seconds | None = None
    """A round closes this many virtual seconds after it opened."""
    partial_work: bool = False
    """A device that would miss the deadline takes fewer steps and sends those, as in FedProx's own code."""
    options: Options = {}
    """Settings of your own method."""


class CompressionConfig(Section):
    """Smaller messages."""

    upload: Literal["none", "eden", "topk"] = "none"
    """eden sends a few bits a number; topk sends the largest, and keeps the rest for the next message."""
    download: Literal["none", "eden"] = "none"
    """eden sends the compressed difference from the model that the device last got."""
    bits: Annotated[Count, Field(le=4)] = 2
    """Bits a number under eden, from 1 to 4."""
    keep: UpToOne = 0.05
    """Share of the numbers that topk sends."""


def _count_or_ids(given: Any) -> Any:
    return _refuse_boolean(given) if isinstance(given, Integral) else _as_texts(given)


class FaultsConfig(Section):
    """Byzantine devices, which misbehave on purpose, to test a method's guards."""

    devices: Annotated[Natural | list[str], BeforeValidator(_count_or_ids)] = 0
    """How many, drawn by the seed, or a list of their ids, as [0,3]."""
    kind: Literal["labels", "flip", "noise"] = "flip"
    """labels moves each label to the next class; flip sends -4 times the update; noise sends noise 10 times as long."""


class PrivacyConfig(Section):
    """Differential privacy and secure aggregation."""

    level: Literal["example", "device"] | None = None
    """example (DP-SGD) protects a person against everybody; device protects a device, and trusts the server."""
    epsilon: Annotated[Positive, Field(le=1e9)] | None = None
    """Each device's budget. It leaves when that is spent."""
    delta: Annotated[Share, Field(ge=1e-300)] = 1e-5
    """The chance that the bound may fail."""
    noise: Annotated[float, Field(ge=1e-3, le=1e6), _Number] | None = None
    """The noise multiplier: the noise's deviation, as a multiple of privacy.clip."""
    steps: Count | None = None
    """In place of noise: the steps (at level device, the updates) that the budget must last. Default: 1,000 (100)."""
    clip: PrivateClip = 1.0
    """The greatest length of one example's gradient, or of one device's update."""
    loss_clip: PrivateClip = 0.05
    """The most that one example's difference of losses counts in a private comparison."""
    public: Annotated[
        dict[str, Annotated[list[Any], Field(min_length=1, max_length=10_000)]], BeforeValidator(_as_in_a_file)
    ] = {}
    """Ranges, categories and classes that are known without the data, as age = [0, 110] or sex = ["f", "m"]."""
    secure_sum: Annotated[Natural, Field(le=MAX_DEVICES)] = 0
    """Secure aggregation: the fewest devices in a sum that the server may see. 0 is off."""
    secure_range: Annotated[Positive, Field(ge=1e-9, le=1e6)] = 8.0
    """In a secure sum, each value of a weighted update is cut to this, either way."""
    smallest_cell: Count = 5
    """No category, mean or cell of a table is told that fewer people have. A site refuses less than its own."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.level is None and (self.epsilon or self.noise or self.steps):
            raise ValueError("nothing is protected unless privacy.level is example or device")
        if self.level and self.epsilon is None:
            raise ValueError("privacy.level needs a budget, in privacy.epsilon")
        if self.noise and self.steps:
            raise ValueError("give privacy.noise or privacy.steps, not both")
        if self.secure_sum == 1:
            raise ValueError("privacy.secure_sum must be 2 or more, since the sum of one update is that update")
        return self


class Goal(NamedTuple):
    """A value for a column of the metrics to reach. Only the loss is better when lower."""

    score: str
    value: float

    def shortfall(self, row: Mapping[str, Any]) -> float:
        now = row.get(self.score)
        if now is None or now != now:
            return float("inf")
        return now - self.value if self.score == "loss" else self.value - now

    def is_met(self, row: Mapping[str, Any]) -> bool:
        return self.shortfall(row) <= 0


class StopConfig(Section):
    """The first limit that is reached ends the run. With none given, 1,000 updates."""

    time: Seconds | None = None
    """Virtual seconds."""
    updates: Count | None = None
    """Regular updates applied by the server."""
    accuracy: UpToOne | None = None
    """Accuracy seen at an evaluation, from 0 to 1."""
    auc: UpToOne | None = None
    """Area under the ROC curve."""
    pr_auc: UpToOne | None = None
    """Average precision."""
    f1: UpToOne | None = None
    """F1 score."""
    precision: UpToOne | None = None
    """Precision."""
    recall: UpToOne | None = None
    """Recall."""
    balanced_accuracy: UpToOne | None = None
    """The mean of the classes' recalls."""
    r2: UpToOne | None = None
    """Share of a regression target's variance that is explained."""
    c_index: UpToOne | None = None
    """Harrell's concordance, for survival."""
    loss: Annotated[float, _Number] | None = None
    """A loss as low as this."""

    def goals(self) -> list[Goal]:
        return [Goal(*pair) for pair in self.model_dump(exclude={"time", "updates"}, exclude_none=True).items()]


class EvalConfig(Section):
    """Evaluation of the global model."""

    every: Seconds | None = None
    """Virtual seconds between evaluations. Default: the slowest device's job time."""
    split: Literal["test", "validation"] = "test"
    """The examples to evaluate on."""
    keep: Literal["last", "best", "auto"] = "last"
    """The model to save. best has the lowest loss on validation data; auto is best for tables, where it can be."""
    scores: Annotated[list[Literal[Score, "brier"]], BeforeValidator(_as_texts)] = []
    """More columns of metrics.csv, each over the whole test set. A table with two classes has auc anyway."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""


class RuntimeConfig(Section):
    """Where and how the work is computed."""

    engine: Literal["simulator", "ray", "threads", "sites"] = "simulator"
    """ray runs the devices as processes on the real clock, and threads as threads of this one. serve sets sites."""
    min_sites: Devices | None = None
    """serve starts with so many sites, and the others may join later. Default: all that are invited."""
    sites: Texts = []
    """The only sites that take part, served or local. Default: all, but a served evaluate skips those that trained."""
    address: str | None = None
    """HOST:PORT of an existing Ray cluster. Without it, Ray starts on this machine."""
    timeout: Annotated[Positive, Field(le=1e12)] = 60.0
    """Seconds after which a real device that is overdue counts as gone."""
    module_folder: str | None = None
    """Where to look for your own package.module too. Default: the config file's folder."""
    executor: Literal["mesh", "serial"] = "mesh"
    """mesh uses every accelerator; serial is the plain reference."""
    accelerators_per_device: Annotated[Count, Field(le=4096)] = 1
    """Each device's weights and optimiser state are sharded over so many. Weights that come sharded set it."""
    block_width: Annotated[Count, Field(le=4096)] | None = None
    """Jobs that one accelerator computes side by side. Default: 1 on a CPU, and elsewhere 16 if they fit."""
    data_memory_mb: Annotated[Positive, Field(le=1e12)] | None = None
    """Training data kept on one accelerator; larger data is fed from the host. Default: half its memory."""


class CheckpointConfig(Section):
    """Saving."""

    every: Positive = 60.0
    """Wall-clock seconds between checkpoints."""


class Range(Section):
    """An interval to search on a logarithmic scale."""

    low: Positive
    high: Positive

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class CompareConfig(Section):
    """Read by the compare command alone."""

    methods: list[str] = ["nowait_plus", "ssp", "fedavg", "fedbuff"]
    """What to compare where --methods is not given; also pooled and alone."""
    score: Literal["accuracy", "loss", Score] | None = None
    """What the methods race on. Default: the score in [stop], else accuracy."""
    target: Positive | None = None
    """The score to reach. Default: that in [stop], else the best that every run reached."""
    trials: Million = 12
    """Tuning trials for each method."""
    built_in_search: bool = False
    """Give a built-in space to each method that has none in compare.search. --tune sets it."""
    tuning_seeds: list[Natural] = [1000]
    """Seeds of each trial; none may be a reported seed."""
    settings: dict[str, dict[str, Any]] = {}
    """For each method, keys that differ from the rest of the file."""
    search: dict[str, dict[str, Any]] = {}
    """For each method, or for all, the values to try for a key: a list, or {low, high}."""

    @model_validator(mode="after")
    def _target_fits_score(self) -> Self:
        if self.target and self.target > 1 and self.score != "loss":
            raise ValueError("compare.target must be at most 1, unless compare.score is loss")
        return self
