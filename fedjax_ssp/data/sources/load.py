"""Finds the reader for `data.source`."""

import logging
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_ssp.config import Config, with_absolute_paths
from fedjax_ssp.data.checks.copies import refuse_copied_files
from fedjax_ssp.data.dataset import Dataset, Examples, Reading, checked
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.hashing import row_hashes
from fedjax_ssp.data.packing import unpack
from fedjax_ssp.data.site_selection import select_examples, select_files
from fedjax_ssp.data.sources import builtin, leaf, tfds
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.images import folders as image_folders
from fedjax_ssp.data.sources.text import corpus, documents, token_files
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.public_schema import refuse_histograms
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.data.tokens import token_rows
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES, suffix_of

_BUILT_IN = {"digits": builtin.digits, "fashion_mnist": builtin.fashion_mnist, "shakespeare": builtin.shakespeare}
_FOR_TABLES = ("features", "bins", "time_column", "levels")
_MAX_ARRAY_BYTES = 64 * 2**30
_NPZ_ARRAYS = ("x", "y", "device", "group", "x_test", "y_test")
# As Keras and MedMNIST write them.
_NPZ_ALIASES = {"x_train": "x", "y_train": "y", "train_images": "x", "train_labels": "y"}
_NPZ_ALIASES |= {"test_images": "x_test", "test_labels": "y_test"}
_log = logging.getLogger(__name__)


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
    return find_data(None, with_absolute_paths(config))


def find_data(
    given: Dataset | Frames | None, config: Config, earlier: Encoding | None = None, consent: Consent | None = None
) -> Dataset:
    """The data that was given from Python, or else what the config names. `earlier` is of the run to continue."""
    is_literal = bool(earlier and earlier.rules.reads_literally)
    how = Reading(consent, is_literal, consent.translation if consent else Translation(), model=earlier)
    data = read_data(given, config, how)
    if earlier:
        data = replace(data, rules=earlier.rules)
    return for_model(replace(data, settled=earlier.fields()) if earlier and is_literal else data, config)


def read_data(given: Dataset | Frames | None, config: Config, how: Reading) -> Dataset:
    refuse_histograms(config)
    if given is None:
        data = replace(checked(_read(corpus.with_task(config), how)), read_with=config.data)
    elif not isinstance(given, Dataset | Frames):
        expected = "what from_arrays, from_frame or load_data returns"
        raise InputError(f"data: expected {expected}, but got {type(given).__name__}")
    elif config.data.test and given.test is None:
        raise InputError("data.test: is for data.source. From Python, give test= to from_arrays or from_frame.")
    else:
        data = checked(given.read(config, how)) if isinstance(given, Frames) else given
    if data is given and data.tabular.guessed and config.method.name == "newton":
        raise InputError(
            f"data: load_data made a guess about {data.tabular.guessed}, and newton does not guess. "
            "Load it with this config."
        )
    data = select_examples(data, config)
    if config.data.group_column not in (None, "none") and not data.is_read_from_tables and data.train.group is None:
        raise InputError("data.group_column: is for tables. Give group= to from_arrays, or an .npz an array group.")
    for key in (key for key in _FOR_TABLES if getattr(config.data, key) and not data.is_table):
        raise InputError(f"data.{key}: is for the columns of a table or a data frame")
    if how.consent and (how.consent.forbidden or how.consent.only or how.translation) and not data.is_read_from_tables:
        raise InputError("policy.toml: has rules for columns, but --data is no table")
    return data


def is_a_table(path: Path, config: Config) -> bool:
    """By names alone."""
    if config.data.text_column or config.data.task == "next_token":
        return False
    return any(suffix_of(one) in TABLE_SUFFIXES for one in (path.iterdir() if path.is_dir() else [path]))


def device_tables(config: Config) -> dict[str, Path]:
    """If the source is a folder with a table for each device, those by their names."""
    source = config.data.source
    if corpus.is_corpus(config) or image_folders.is_image_folder(Path(source)):
        return {}
    if not Path(source).is_absolute() or not Path(source).is_dir() or _kind(Path(source), "data.source") != "a table":
        return {}
    from fedjax_ssp.data.sources.table_files import table_files  # pandas is slow to import

    return {str(name): file for name, file in select_files(table_files(Path(source)), config).items()}


def for_model(data: Dataset, config: Config) -> Dataset:
    if not config.model.pretrained or data.text.vocabulary or hub.family(config.model.pretrained) in hub.VISION:
        return data
    vocabulary = hub.model_config(config.model.pretrained)["vocab_size"]

    def as_rows(part: Examples) -> Examples:
        x = unpack(data.arrays.x_layout, part.x) if data.x_layout else part.x
        return part._replace(x=token_rows(data.origin, None if data.text.alphabet else x, vocabulary))

    train, test = as_rows(data.train), data.test and as_rows(data.test)
    return replace(data, train=train, test=test, vocabulary=vocabulary, x_layout=None)


def _read(config: Config, how: Reading) -> Dataset:
    keys = config.data
    if keys.source in _BUILT_IN or keys.source.startswith("tfds:"):
        if keys.test:
            raise InputError(f"data.test: is for data in files, and not for {keys.source}")
        return _BUILT_IN[keys.source]() if keys.source in _BUILT_IN else tfds.read(config, how)
    path, test = Path(keys.source), Path(keys.test) if keys.test else None
    if corpus.is_corpus(config):
        found = corpus.find_corpus(config)
        is_text = suffix_of(found.files[0]) in corpus.TEXT_SUFFIXES
        return documents.read(found, config, how) if is_text else token_files.read(found, config, how.rules)
    if image_folders.is_image_folder(path):
        return image_folders.read(config, how)
    kind = _kind(path, "data.source")
    if test and _kind(test, "data.test", kind) != kind:
        raise InputError(f"data.test: {test} must be {kind}, as data.source is")
    if test and test.samefile(path):
        raise InputError("data.test: is data.source itself. Leave it out, to hold out data.test_share.")
    if kind == "LEAF data":
        return leaf.read(path, test)
    if kind == "an .npz":
        return _read_npz(path, test, how, keys.group_column)
    from fedjax_ssp.data.sources.table_files import read, table_files  # pandas is slow to import

    files, test_files = table_files(path, how.reads_literally), table_files(test, how.reads_literally) if test else {}
    if both := {*files.values()} & {*test_files.values()}:
        raise InputError(f"data.test: {min(both)} lies among the devices' tables. Move it out of that folder.")
    return read(select_files(files, config), test_files, config, how)


def _kind(path: Path, key: str, expected: str | None = None) -> str:
    if not path.exists():
        raise InputError(f"{key}: {path} does not exist.{suggest(path.name, _BUILT_IN)}")
    suffix = suffix_of(path)
    if suffix == ".json" or any(path.glob("train/*.json")):
        return "LEAF data"
    # UCI calls the test part of NAME.data NAME.test.
    if path.is_dir() or suffix in TABLE_SUFFIXES or (suffix == ".test" and expected):
        return "a table"
    if suffix == ".npz":
        return "an .npz"
    raise InputError(
        f"{key}: {path} is not a table ({', '.join(TABLE_SUFFIXES)}), an .npz, LEAF's .json, or for next_token a .bin"
    )


def read_arrays(path: Path, required: list[str]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_ARRAY_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {_MAX_ARRAY_BYTES // 2**30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            # `X` and `X_test` are common spellings.
            found = {name if name.lower() in arrays.files else name.lower(): arrays[name] for name in arrays.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise InputError(
                f"{path}: holds Python objects, and nothing is unpickled. Save text as .astype(str)."
            ) from error
        raise InputError(f"{path}: cannot be read as an .npz; is it cut short? ({error})") from error
    found = {name if _NPZ_ALIASES.get(name) in found else _NPZ_ALIASES.get(name, name): found[name] for name in found}
    if missing := [name for name in required if name not in found]:
        raise InputError(f"{path}: no array {missing[0]} among {', '.join(found)}")
    return found


def _read_npz(path: Path, test_path: Path | None, how: Reading, group_column: str | None) -> Dataset:
    arrays = read_arrays(path, ["x", "y"])
    for name in sorted(set(arrays) - set(_NPZ_ARRAYS)):
        if not how.reads_literally and (advice := suggest(name, set(_NPZ_ARRAYS) - set(arrays), cutoff=0.8)):
            raise InputError(f"{path}: unknown array {name}.{advice}")
        _log.warning("%s: the array %s is not used.", path, name)
    if ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(f"{path}: x_test and y_test must come together")
    test = Examples(arrays["x_test"], arrays["y_test"]) if "x_test" in arrays else None
    if test_path:
        own = read_arrays(test_path, [])
        x, y = ("x_test", "y_test") if "x_test" in own else ("x", "y")
        if x not in own or y not in own:
            raise InputError(f"{test_path}: needs the arrays x and y, or x_test and y_test")
        test = Examples(own[x], own[y], own.get("device") if x == "x" and "device" in arrays else None)
        if group_column != "none" and not how.reads_literally and test.x.ndim and arrays["x"].ndim:
            refuse_copied_files([path, test_path], [row_hashes(x, None, {}) for x in (arrays["x"], test.x)])
    group = None if how.reads_literally else arrays.get("group")
    return Dataset(Examples(arrays["x"], arrays["y"], arrays.get("device"), group), test, str(path))
