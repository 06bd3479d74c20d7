"""The keys of `[data]`.

Keep them in this order, since a site's privacy account stores hashes of their JSON form.
"""
# ruff: noqa: RUF012 (pydantic copies a mutable default)

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.values import (
    ClassWeights,
    CommaSeparated,
    Conditions,
    Count,
    Definitions,
    Devices,
    MissingCodes,
    Natural,
    Positive,
    Share,
    Texts,
    TextsByName,
)

_FOR_TABLES = Key(accepted_by=("newton", "describe"))
_FILE = Key(holds="path", may_be_url=True, sent=False, fixed_on_resume=False)
_READING = Key(read_with_files=True)
_READING_NEW_ROWS_TOO = Key(read_with_files=True, kept_for_new_rows=True)
_EXPRESSIONS = Key(holds="expressions", added_later=True)


class DataConfig(Section):
    """The examples, and how they are spread over the devices (the clients of federated learning)."""

    every_key = Key(binds_device_state=False)

    source: Annotated[str, _FILE, _FOR_TABLES, Key(simulated=True)] = "digits"
    """The training data: digits, fashion_mnist, shakespeare, tfds:NAME, or a path. A path may hold tables, .npz arrays,
    LEAF data, text, chats, tokens or images."""
    test: Annotated[str | None, _FILE, _FOR_TABLES, _READING] = None
    """Separate test examples, in the same format as data.source. Default: the source's own test split if it has one,
    and otherwise data.test_share of its examples."""
    devices: Annotated[Devices | None, _FOR_TABLES, Key(in_approval=False, simulated=True)] = None
    """The number of devices. Default: as many as the data or fleet.table names. If neither names any, 20, or fewer for
    data with under 100 people."""
    partition: Annotated[Literal["iid", "dirichlet", "labels", "by_speed"], _FOR_TABLES, Key(simulated=True)] = "iid"
    """How to split data that names no devices. All choices but iid give non-IID data."""
    alpha: Annotated[Positive, _FOR_TABLES, Key(simulated=True)] = 0.5
    """The concentration of the dirichlet partition. Lower values make the devices' labels differ more."""
    labels_per_device: Annotated[Count, _FOR_TABLES, Key(simulated=True)] = 2
    """The number of different labels on each device, under data.partition = labels."""
    label_column: Annotated[str, _FOR_TABLES, _READING_NEW_ROWS_TOO, Key(holds="columns")] = "label"
    """The column of a table, or the feature of a TFDS set, that holds the label (the outcome)."""
    device_column: Annotated[str | None, _FOR_TABLES, _READING] = None
    """The column or TFDS feature that names each example's device. Default: a table's column called device, if it has
    one."""
    group_column: Annotated[str | None, _FOR_TABLES, _READING_NEW_ROWS_TOO, Key(holds="columns")] = None
    """The column that identifies a person: rows with the same value belong to one person. Give none if all rows or
    images are independent. Default: an identifier column whose values repeat."""
    missing: Annotated[MissingCodes, _FOR_TABLES, _READING_NEW_ROWS_TOO] = None
    """Codes that stand for a missing value, in all columns (999) or by column (age=999). Give [] to confirm that
    extreme values are real."""
    accept_differences: Annotated[Texts, _FOR_TABLES, Key(in_approval=False, fixed_on_resume=False)] = []
    """Columns whose values are allowed to differ widely between sites."""
    features: Annotated[Texts, _FOR_TABLES, _READING, Key(holds="columns")] = []
    """The columns of a table to use as features. Default: all but the label, identifiers and dates."""
    ignore_columns: Annotated[list[str], _FOR_TABLES, _READING] = []
    """Columns of a table to leave out of the features."""
    columns: Annotated[Texts, _FOR_TABLES, _READING_NEW_ROWS_TOO] = []
    """The names of all the columns, in order, for tables that have no header."""
    categories: Annotated[Texts, _FOR_TABLES, _READING, Key(holds="columns")] = []
    """Columns to treat as categories, even though they hold numbers or look like identifiers."""
    levels: Annotated[TextsByName, _FOR_TABLES, _READING_NEW_ROWS_TOO, Key(added_later=True)] = {}
    """The levels of a category in order, such as smoking=never,former,current. The first is the reference level."""
    derive: Annotated[Definitions, _FOR_TABLES, _READING_NEW_ROWS_TOO, _EXPRESSIONS] = {}
    """New columns of a table, each with the expression that computes it, such as bmi=weight/height**2."""
    where: Annotated[Conditions, _FOR_TABLES, _READING_NEW_ROWS_TOO, _EXPRESSIONS] = []
    """Eligibility criteria, such as age>=18, applied in order. flow.csv counts the rows that each excludes."""
    test_where: Annotated[str | None, _FOR_TABLES, _READING, _EXPRESSIONS] = None
    """The condition that the rows of the test split meet, such as year>=2024."""
    by: Annotated[str | None, _FOR_TABLES, _READING, Key(holds="columns", added_later=True)] = None
    """describe and evaluate give their figures for each value of this column too."""
    bins: Annotated[Natural, Field(le=256), _FOR_TABLES] = 0
    """Turn each numeric column into a linear spline with up to this many pieces between its quantiles, so that its
    effect need not be a straight line. 0 is off."""
    time_column: Annotated[str | None, _FOR_TABLES, _READING_NEW_ROWS_TOO, Key(holds="columns")] = None
    """For survival analysis, the column with the time to the event or to the end of follow-up."""
    text_column: Annotated[str | None, _READING_NEW_ROWS_TOO, Key(holds="columns")] = None
    """The column of a table that model.pretrained reads, or the field of a .jsonl file that holds the documents."""
    max_tokens: Annotated[Count, Field(ge=3, le=2**16), _READING_NEW_ROWS_TOO] = 64
    """The context length, in tokens. Plain text is packed into windows of this length. A chat or a table's cell is cut
    or padded to it."""
    max_test_windows: Annotated[Count, _READING] = 4096
    """The largest number of windows of packed text in the test split."""
    tokenizer: Annotated[str | None, _READING, Key(holds="hub model", fixed_on_resume=False)] = None
    """The hub name or folder of a model whose tokenizer to use. Default: the tokenizer of model.pretrained, and without
    one, a token for each character."""
    token_type: Annotated[Literal["uint16", "uint32", "uint64"] | None, _READING] = None
    """The type of the token ids in a .bin file. uint64 also reads int64. Default: uint16, or uint32 if the vocabulary
    needs it."""
    image_size: Annotated[Count, Field(le=4096), _READING_NEW_ROWS_TOO] = 32
    """Image files are resized to this many pixels a side. A pretrained model uses its own size."""
    input_feature: Annotated[CommaSeparated, _FOR_TABLES, _READING] = None
    """The features of a TFDS set that are the model's input, such as a,b. Default: the set's supervised input, or else
    all its other features."""
    task: Annotated[Literal["auto", "classification", "regression", "survival", "next_token"], _FOR_TABLES] = "auto"
    """What the model predicts. Under auto, labels that are text or whole numbers mean classification, other numbers
    mean regression, and a language model means next_token."""
    positive: Annotated[Texts, _FOR_TABLES, Key(kept_for_new_rows=True)] = []
    """The labels that count as the positive class or, for survival, as the event. All other labels are negative."""
    class_weights: Annotated[ClassWeights, Key(accepted_by=("describe",))] = None
    """The weights of the classes in the training loss: balanced, or a weight for some labels, such as ill=5."""
    test_share: Annotated[Share, _FOR_TABLES] = 0.2
    """The share of each device's examples that form the test split, if the data has none of its own. Under newton the
    default is 0."""
    validation_share: Annotated[Share | None, Key(accepted_by=("describe",))] = None
    """The share of each device's training examples that form the validation split. Default: 0.1 if eval.keep chooses
    the best model, 0.05 if something else needs the split, and otherwise 0."""
    standardise: Annotated[bool | None, _FOR_TABLES] = None
    """Scale each feature or channel, and a regression's target, to mean 0 and standard deviation 1. Default: on for
    tables only."""
    pixels: bool | None = None
    """Whether the inputs are pixels, which are divided by 255. Default: true if they have the shape and range of
    images."""
    pool: Count = 1
    """Shrink images by averaging over squares of this many pixels a side."""
    augment: Annotated[list[str], Key(holds="code")] = []
    """Augmentations to apply, in order, to each training image and its mask: crop, flip, or package.module:function."""

    @property
    def holds_out(self) -> bool:
        """Whether some rows are held out for testing, if the data has no test part of its own."""
        return bool(self.test_share or self.test_where)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.task == "survival" and not self.time_column:
            raise ValueError("survival needs the times, in data.time_column")
        if self.time_column and self.task not in ("auto", "survival"):
            raise ValueError(f"data.time_column is for survival, but data.task is {self.task}")
        if self.test_where and (self.test or self.test_share not in (0, type(self).model_fields["test_share"].default)):
            raise ValueError(
                f"data.test_where chooses the test rows, so leave out data.test{'_share' * (not self.test)}"
            )
        if self.bins == 1:
            raise ValueError("data.bins must be 2 or more, or 0 for none")
        return self
