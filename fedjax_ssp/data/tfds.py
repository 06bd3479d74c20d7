"""Reads a TensorFlow Datasets set into arrays. Only preparing one needs TensorFlow."""

import hashlib
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.patching import replaced

_MAX_BYTES = 64 * 2**30


def read(config: DataConfig) -> Dataset:
    name = config.source.removeprefix("tfds:")
    builder = _builder(name)
    features = _features(builder.info, config)
    builder = builder if builder.is_prepared() else _prepare(name)
    info = builder.info
    if "train" not in info.splits:
        raise InputError(f"{config.source}: no train split among {', '.join(info.splits)}")
    if int(info.dataset_size) > _MAX_BYTES:
        raise InputError(f"{config.source}: larger than the limit of {_MAX_BYTES // 2**30} GiB")
    test = next((split for split in ("test", "validation") if split in info.splits), None)
    test_examples = _decoded(builder, test, features) if test else None
    return Dataset(_decoded(builder, "train", features), test_examples, config.source)


def _features(info: Any, config: DataConfig) -> list[str]:
    """The names of the input, the label and the device, checked before anything is downloaded."""
    supervised = info.supervised_keys or (None, None)
    label = supervised[1] if config.label_column == "label" and supervised[1] else config.label_column
    names: dict[str, Any] = {"input_feature": config.input_feature or supervised[0], "label_column": label}
    if config.device_column:
        names["device_column"] = config.device_column
    for key, name in names.items():
        if not isinstance(name, str) or name not in info.features:
            raise InputError(f"data.{key}: name one of the features of {config.source}: {', '.join(info.features)}")
        tensor = info.features[name].get_tensor_info()
        if not hasattr(tensor, "shape") or (key == "input_feature" and np.dtype(tensor.np_dtype).kind in "OSU"):
            raise InputError(f"data.{key}: {name} of {config.source} is nested or text, and not an array of numbers")
    return list(names.values())


def _builder(name: str) -> Any:
    import tensorflow_datasets as tfds

    # Without this, TFDS asks Google's storage about each set, and retries for minutes when offline.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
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
    import tensorflow_datasets as tfds

    if importlib.util.find_spec("tensorflow") is None:
        raise _needs_tensorflow(name)
    try:
        builder = tfds.builder(name, file_format="array_record")
        # TFDS's own ten tries at each file take minutes when there is no network.
        with replaced(importlib.import_module("tensorflow_datasets.core.download.downloader"), MAX_RETRIES=3):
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


def _decoded(builder: Any, split: str, features: list[str]) -> Examples:
    """Decoding takes many seconds, so the arrays are cached."""
    folder = Path(builder.data_dir)
    files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir())
    stamp = hashlib.sha256(repr((str(folder), files, split, features)).encode()).hexdigest()[:24]
    cache = platformdirs.user_cache_path("fedjax-ssp", ensure_exists=True) / f"{builder.name}-{stamp}.npz"
    if not cache.exists():
        columns = list(zip(*([row[name] for name in features] for row in _rows(builder, split)), strict=True))
        try:
            arrays = [np.array(column) for column in columns]
        except ValueError as error:
            raise InputError(f"tfds:{builder.name}: the examples of {features[0]} differ in shape") from error
        with tempfile.NamedTemporaryFile(dir=cache.parent, delete=False) as partial:
            np.savez(partial, *arrays)
        Path(partial.name).replace(cache)
    with np.load(cache, allow_pickle=False) as saved:
        return Examples(*saved.values())


def _rows(builder: Any, split: str) -> Any:
    if builder.info.file_format is not None and builder.info.file_format.value == "array_record":
        source = builder.as_data_source(split=split)
        for start in range(0, len(source), 4096):
            yield from source.__getitems__(range(start, min(start + 4096, len(source))))
    elif importlib.util.find_spec("tensorflow") is None:
        raise _needs_tensorflow(builder.name)
    else:
        yield from builder.as_dataset(split=split).as_numpy_iterator()
