"""Reads a TensorFlow Datasets set into arrays. Only preparing one needs TensorFlow."""

import functools
import hashlib
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.data.dataset import Dataset, Examples, Reading
from fedjax_ssp.data.sources.frames import from_frame
from fedjax_ssp.data.sources.source import Source
from fedjax_ssp.errors import InputError, as_input_error, suggest
from fedjax_ssp.patching import keep_tfds_from_google_storage, with_few_tfds_retries

_MAX_BYTES = 64 * 2**30


def read(config: Config, how: Reading) -> Dataset:
    """Read a TFDS set. Several scalar features make a table, and several arrays make a dict."""
    keys, name = config.data, config.data.source.removeprefix("tfds:")
    builder = _builder(name)
    features = _leaves(builder.info.features)
    inputs, others = _chosen(builder.info, features, keys)
    is_table = bool(keys.text_column) or (len(inputs) > 1 and all(features[feature].shape == () for feature in inputs))
    for feature in inputs:
        if not is_table and np.dtype(features[feature].np_dtype).kind in "OSU":
            advice = "Leave it out of data.input_feature, or make it data.text_column for model.pretrained."
            raise InputError(f"data.input_feature: {feature} of {keys.source} is text. {advice}")
    builder = builder if builder.is_prepared() else _prepare(name)
    info = builder.info
    if "train" not in info.splits:
        raise InputError(f"{keys.source}: no train split among {', '.join(info.splits)}")
    if int(info.dataset_size) > _MAX_BYTES:
        raise InputError(f"{keys.source}: larger than the limit of {_MAX_BYTES // 2**30} GiB")
    splits = ["train", *[split for split in ("test", "validation") if split in info.splits][:1]]
    parts = [_decoded(builder, split, inputs + others) for split in splits]
    if is_table:
        import pandas as pd

        coded = {feature: "category" for feature in inputs if hasattr(features[feature], "num_classes")}
        train, *test = (pd.DataFrame(part).astype(coded) for part in parts)
        frames = from_frame(train, *others, test=test[0] if test else None)
        return frames.read(config, how, keys.source)
    xs: list[Any] = [
        part[inputs[0]] if len(inputs) == 1 else {feature: part[feature] for feature in inputs} for part in parts
    ]
    train, *test = (Examples(x, *(part[feature] for feature in others)) for x, part in zip(xs, parts, strict=True))
    return Dataset(train, test[0] if test else None, keys.source)


def _leaves(features: Any, prefix: str = "") -> dict[str, Any]:
    """Return the features by their paths, such as `origin/page`."""
    if type(features).__name__ != "FeaturesDict":
        return {prefix[:-1]: features}
    return {path: leaf for name, part in features.items() for path, leaf in _leaves(part, f"{prefix}{name}/").items()}


def _chosen(info: Any, features: dict[str, Any], keys: DataConfig) -> tuple[list[str], list[str]]:
    """Return the names of the inputs, and of the label and the device. Nothing is downloaded before this check."""

    def find(key: str, name: Any) -> list[str]:
        found = [path for path in features if f"{path}/".startswith(f"{name}/")]
        if not found or (key != "input_feature" and found != [name]):
            raise InputError(f"data.{key}: name one of the features of {keys.source}: {', '.join(features)}")
        if lists := [path for path in found if not hasattr(features[path].get_tensor_info(), "shape")]:
            raise InputError(f"data.{key}: {lists[0]} of {keys.source} is a list of records, and not an array")
        return found

    supervised = info.supervised_keys or (None, None)
    label = supervised[1] if keys.label_column == "label" and supervised[1] else keys.label_column
    others = find("label_column", label) + (find("device_column", keys.device_column) if keys.device_column else [])
    named = keys.text_column or keys.input_feature or supervised[0] or list(features)
    names = named.values() if isinstance(named, dict) else named
    if isinstance(names, str):
        names = names.split(",")
    inputs = [path for name in names for path in find("input_feature", str(name).strip()) if path not in others]
    if not inputs:
        raise InputError(f"data.input_feature: {keys.source} has no feature beside the label")
    return inputs, others


def _builder(name: str) -> Any:
    import tensorflow_datasets as tfds

    keep_tfds_from_google_storage()
    try:
        return tfds.builder(name)
    except tfds.core.DatasetNotFoundError as error:
        hint = suggest(name, tfds.list_builders(with_community_datasets=False))
        raise InputError(f"data.source: TFDS has no set {name!r}, in its catalogue or its folder.{hint}") from error
    except ImportError as error:
        raise _needs_tensorflow(name) from error
    except (TypeError, ValueError) as error:
        raise InputError(f"data.source: tfds:{name}: {error}") from error


def _prepare(name: str) -> Any:
    """Download the set, write it as array records, and return its builder."""
    import tensorflow_datasets as tfds

    if importlib.util.find_spec("tensorflow") is None:
        raise _needs_tensorflow(name)
    try:
        builder = tfds.builder(name, file_format="array_record")
        with with_few_tfds_retries():
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # each builder fails in a way of its own
        raise InputError(
            f"data.source: could not download and prepare tfds:{name} ({str(error)[:200]}). Check the network, "
            "or prepare it on another machine and point TFDS_DATA_DIR at a copy."
        ) from error
    return builder


def _needs_tensorflow(name: str) -> InputError:
    return InputError(
        f'data.source: preparing tfds:{name} needs TensorFlow: pip install ".[tfds]" in the project folder. '
        "Or point TFDS_DATA_DIR at a copy prepared as array_record, which is read without it."
    )


def _decoded(builder: Any, split: str, features: list[str]) -> dict[str, np.ndarray]:
    """Return one split's features as arrays. Decoding takes many seconds, so they are cached on the disk."""
    folder = Path(builder.data_dir)
    files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir())
    stamp = hashlib.sha256(repr((str(folder), files, split, features)).encode()).hexdigest()[:24]
    cache = platformdirs.user_cache_path("fedjax-ssp", ensure_exists=True) / f"{builder.name}-{stamp}.npz"
    if not cache.exists():
        paths = [name.split("/") for name in features]
        rows = ([functools.reduce(dict.__getitem__, path, row) for path in paths] for row in _rows(builder, split))
        arrays = []
        for name, column in zip(features, zip(*rows, strict=True), strict=True):
            with as_input_error(f"tfds:{builder.name}: the examples of {name} differ in shape"):
                arrays.append(np.array(column))
        with tempfile.NamedTemporaryFile(dir=cache.parent, delete=False) as partial:
            np.savez(partial, *arrays)
        Path(partial.name).replace(cache)
    with np.load(cache, allow_pickle=False) as saved:
        texts = (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array for array in saved.values())
        return dict(zip(features, texts, strict=True))


def _rows(builder: Any, split: str) -> Any:
    if builder.info.file_format is not None and builder.info.file_format.value == "array_record":
        source = builder.as_data_source(split=split)
        for start in range(0, len(source), 4096):
            yield from source.__getitems__(range(start, min(start + 4096, len(source))))
    elif importlib.util.find_spec("tensorflow") is None:
        raise _needs_tensorflow(builder.name)
    else:
        yield from builder.as_dataset(split=split).as_numpy_iterator()


TFDS = Source(
    recognises=lambda config: config.data.source.startswith("tfds:"),
    read=read,
    keys=("input_feature", "label_column", "device_column", "text_column"),
)
