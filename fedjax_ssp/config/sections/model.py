"""The keys of `[model]`."""
# ruff: noqa: RUF012 (pydantic copies a mutable default)

from typing import Annotated, Literal

from pydantic import Field

from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.values import Count, Natural, NonNegative, Options, TextByName, Texts, Times, Widths

OWN_TRAINER = "own"  # the `model.trainer` that names no code

_NEWTON_ONLY = Key(accepted_by=("newton",), newton_only=True)
_EXPRESSION = Key(holds="expressions", added_later=True)
# The weights are compared by their content, so their folder may move.
_WEIGHTS = Key(fixed_on_resume=False, binds_device_state=False)


class ModelConfig(Section):
    """The model and its loss."""

    name: Annotated[str, Key(holds="code", accepted_by=("newton",))] = "mlp"
    """The model: linear, mlp, table, lenet, resnet, transformer, vit, char_transformer, or package.module:factory. auto
    means table for a table, and otherwise mlp. It is the default of nowait_plus, if no other key shapes the model."""
    trainer: Annotated[str | None, Key(holds="code", added_later=True)] = None
    """Your own training code, in place of a Flax model and its data: a package.module:factory that makes one device's
    trainer. own stands for trainers that come from Python, or that the sites bring."""
    hidden: Widths = [200, 200]
    """The widths of the mlp's hidden layers."""
    depth: Annotated[Count, Field(le=2000)] | None = None
    """The resnet's number of layers, which must be 6n + 2, or a transformer's number of blocks. Default: 20 for resnet,
    4 for transformer and vit, and 2 for char_transformer."""
    width: Count | None = None
    """The channels of the resnet's first layer, or a transformer's width. Default: 16 for resnet, 128 for transformer
    and vit, and 64 for char_transformer."""
    heads: Count | None = None
    """The number of attention heads of the transformer or vit. Default: model.width divided by 32."""
    rematerialise: bool = False
    """Gradient checkpointing: a decoder or ViT computes each block again for its gradient. That takes a third more
    work, and far less memory."""
    norm: Literal["batch", "group"] = "group"
    """The resnet's normalisation layers."""
    options: Annotated[Options, Key(holds="code options")] = {}
    """Keyword arguments for your own model factory."""
    loss: Annotated[str | None, Key(holds="code")] = None
    """Your own loss: a package.module:function of (outputs, labels). Default: cross-entropy, or the squared error for
    regression."""
    metrics: Annotated[list[str], Key(holds="code")] = []
    """Your own metrics, each a package.module:function of (outputs, labels). Each gets a column in metrics.csv."""
    frozen: list[str] = []
    """The parameters that are not trained, as patterns of their paths, such as Dense_0/*."""
    trainable: list[str] = []
    """The only parameters that are trained, as patterns of their paths, such as *lora*. A parameter that also matches
    model.frozen is not trained."""
    personal: list[str] = []
    """The parameters that each device trains for itself and never sends, as patterns of their paths, such as head/*."""
    pretrained: Annotated[str | None, _WEIGHTS, Key(holds="hub model")] = None
    """A Llama, Qwen, ViT, DINOv2, BERT or GPT-2 model to fine-tune, by its folder or hub name. NAME@REVISION pins a hub
    model's revision."""
    tuning: Literal["lora", "lora_both", "full"] = "lora"
    """How model.pretrained is fine-tuned. lora trains one of the two factors of each LoRA adapter, so that averaging
    adapters is exact. lora_both trains both factors. full trains all weights."""
    lora_targets: Texts = []
    """The layers that get LoRA adapters, by the ends of their names, such as down_proj. Default: the query and value
    projections."""
    lora_rank: Annotated[Natural, Field(le=1024)] = 4
    """The rank of the LoRA adapters. 0 trains the model's head alone."""
    start_from: Annotated[str | None, _WEIGHTS, Key(holds="path", may_be_url=True, sent=False)] = None
    """The folder or URL of an earlier run, whose final model gives this run's initial parameters."""
    family: Annotated[str | None, _NEWTON_ONLY, Key(added_later=True)] = None
    """Under newton, the kind of regression, such as linear, logistic, cox, or poisson for counts. Default: chosen from
    the label."""
    formula: Annotated[str | None, _NEWTON_ONLY, _EXPRESSION] = None
    """Under newton, the outcome and the terms, such as died ~ treated * sex + log(crp) + spline(age, 40, 60, 80)."""
    offset: Annotated[str | None, _NEWTON_ONLY, _EXPRESSION] = None
    """Under newton, a column or an expression that is added to the linear predictor, such as log(days)."""
    weights: Annotated[str | None, _NEWTON_ONLY, _EXPRESSION] = None
    """Under newton, a column or an expression with each row's sampling weight. The errors are then robust."""
    propensity: Annotated[str | None, _NEWTON_ONLY, _EXPRESSION] = None
    """Under newton, the formula of a treatment, such as treated ~ age + sex. It is fitted first, and each row is
    weighted by the inverse of the probability of its own treatment, stabilised."""
    site_estimates: Annotated[Texts, _NEWTON_ONLY, Key(added_later=True)] = []
    """Under newton, the terms that each site also estimates by itself, for I² and a random-effects mean."""
    risk_at: Annotated[Times, _NEWTON_ONLY, Key(added_later=True)] = []
    """For Cox's model under newton, the times by which the saved model predicts the absolute risk of the event."""
    ridge: Annotated[NonNegative | None, _NEWTON_ONLY] = None
    """Under newton, the ridge (L2) penalty on the coefficients, which is 1 / C in scikit-learn. Default: 0, or 1 with
    data.bins."""
    reference: Annotated[TextByName, _NEWTON_ONLY, Key(holds="columns")] = {}
    """Under newton, the reference level of a category, such as ward=heart. The category's other levels are compared
    with it. Default: the first level."""
    missing_values: Annotated[Literal["drop", "mark"] | None, _NEWTON_ONLY] = None
    """Under newton, drop leaves out each row that has a missing value, and mark gives missing values a term of their
    own. Default: drop, or mark with data.bins."""
