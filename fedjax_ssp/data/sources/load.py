"""Loads the data that a config names, or takes it from Python."""

from dataclasses import replace
from pathlib import Path

from fedjax_ssp.buckets.copies import naming_urls, with_urls
from fedjax_ssp.config import Config, with_absolute_paths
from fedjax_ssp.config.formula import with_formula
from fedjax_ssp.data.dataset import Dataset, Examples, Reading
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.packing import unpack
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.site_selection import select_examples, select_files
from fedjax_ssp.data.sources.arrays import checked
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.in_buckets import with_local_files
from fedjax_ssp.data.sources.registry import find_source, require_source
from fedjax_ssp.data.sources.tables import TABLES
from fedjax_ssp.data.sources.text import corpus
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.public import refuse_chosen_rows, refuse_histograms
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.data.tokens import token_rows
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES, suffix_of

_TABLE_KEYS = ("features", "bins", "time_column", "levels", "by")
_ROW_KEYS = ("derive", "where", "test_where")  # also for a table that holds text


def load_data(config: Config) -> Dataset:
    """Read the data that `config.data.source` names.

    Args:
        config: Its `[data]` section says how.

    Example:
        >>> digits = fs.load_data(config)
        >>> fs.train(data=digits, config=config).summary["examples"]
        1797
    """
    if not isinstance(config, Config):
        raise InputError(f"load_data: expected a fedjax_ssp.Config, but got {type(config).__name__}")
    return find_data(None, with_absolute_paths(with_formula(config)))


def find_data(
    given: Dataset | Frames | None,
    config: Config,
    earlier: Encoding | None = None,
    consent: Consent | None = None,
    is_one_site: bool = False,
) -> Dataset:
    """Return the data to train on: `given` from Python, or else what the config names.

    `earlier` is the encoding of an older release's run that is being continued.
    """
    rules = earlier.rules if earlier else Rules()
    translation = consent.translation if consent else Translation()
    how = Reading(consent, rules.reads_literally, translation, model=earlier, is_one_site=is_one_site)
    data = read_data(given, config, how)
    return for_model(replace(data, rules=rules), config)


def read_data(given: Dataset | Frames | None, config: Config, how: Reading) -> Dataset:
    """Return the checked examples of the selected sites, and refuse keys and site rules that do not fit them."""
    refuse_histograms(config)
    refuse_chosen_rows(config)
    data = _from_source(config, how) if given is None else _from_python(given, config, how)
    data = select_examples(data, config)
    if config.data.group_column not in (None, "none") and not data.is_read_from_tables and data.train.group is None:
        raise InputError("data.group_column: is for tables. Give group= to from_arrays, or an .npz an array group.")
    for key in _TABLE_KEYS:
        if getattr(config.data, key) and not data.is_table:
            raise InputError(f"data.{key}: is for the columns of a table or a data frame")
    for key in _ROW_KEYS:
        if getattr(config.data, key) and not data.is_read_from_tables:
            raise InputError(f"data.{key}: is for the rows of a table or a data frame")
    if how.consent and (how.consent.forbidden or how.consent.only or how.translation) and not data.is_read_from_tables:
        raise InputError("policy.toml: has rules for columns, but --data is no table")
    return data


def _from_source(config: Config, how: Reading) -> Dataset:
    resolved = corpus.with_task(with_local_files(config))
    with naming_urls():
        source = require_source(resolved)
        data = checked(source.read(resolved, how))
    files = replace(data.files, read_with=config.data, source_keys=source.keys)
    return replace(data, origin=with_urls(data.origin), files=files)


def _from_python(given: Dataset | Frames, config: Config, how: Reading) -> Dataset:
    if not isinstance(given, Dataset | Frames):
        expected = "what from_arrays, from_frame or load_data returns"
        raise InputError(f"data: expected {expected}, but got {type(given).__name__}")
    if config.data.test and given.test is None:
        raise InputError("data.test: is for data.source. From Python, give test= to from_arrays or from_frame.")
    if isinstance(given, Frames):
        return checked(given.read(config, how))
    if given.tabular.guessed and config.is_exact_fit:
        raise InputError(
            f"data: load_data made a guess about {given.tabular.guessed}, and newton does not guess. "
            "Load it with this config."
        )
    return given


def is_a_table(path: Path, config: Config) -> bool:
    """Return whether a site's data is a table of features, judging by file names alone.

    The answer goes into the hash of a site's approvals, so it must not change when a source is added.
    """
    if config.data.text_column or config.data.task == "next_token":
        return False
    return any(suffix_of(file) in TABLE_SUFFIXES for file in (path.iterdir() if path.is_dir() else [path]))


def device_tables(config: Config) -> dict[str, Path]:
    """Return each device's table by the device's name, if the source is a folder of tables. Otherwise return none."""
    config = with_local_files(config)
    folder = Path(config.data.source)
    if find_source(config) is not TABLES or not folder.is_dir():
        return {}
    from fedjax_ssp.data.sources.table_files import table_files  # pandas is slow to import

    return {str(name): file for name, file in select_files(table_files(folder), config).items()}


def for_model(data: Dataset, config: Config) -> Dataset:
    """Return the data with its inputs as rows of token ids, if a pretrained text model takes the user's own ids."""
    pretrained, layout = config.model.pretrained, data.arrays.x_layout
    if not pretrained or data.text.vocabulary or hub.family(pretrained) in hub.VISION:
        return data
    vocabulary = hub.model_config(pretrained)["vocab_size"]

    def as_rows(split: Examples) -> Examples:
        x = unpack(layout, split.x) if layout else split.x
        return split._replace(x=token_rows(data.origin, None if data.text.alphabet else x, vocabulary))

    return replace(
        data,
        train=as_rows(data.train),
        test=data.test and as_rows(data.test),
        arrays=replace(data.arrays, x_layout=None),
        text=replace(data.text, vocabulary=vocabulary),
    )
