"""A trained model: how it is built, saved, loaded and asked."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import checked_inputs, in_column_order
from fedjax_ssp.data.encoding import Encoding, encode_text
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.factory import build_module
from fedjax_ssp.models.network import Network, Variables, make_network, with_values
from fedjax_ssp.storage.folder import RunFolder

_PREDICTION_BATCH = 256


@dataclass(frozen=True)
class TrainedModel:
    """The global model, with the way from raw features to the user's own labels."""

    _network: Network
    _variables: Variables
    _encoding: Encoding

    @property
    def variables(self) -> dict[str, Any]:
        """Every collection: `params`, and for example `batch_stats`."""
        return self._variables.collections()

    @property
    def params(self) -> dict[str, Any]:
        return self.variables["params"]

    @cached_property
    def module(self) -> Any:
        """The Flax module with these values: an NNX one in evaluation mode, or a bound Linen one."""
        return self._network.bind(jax.tree.map(jax.numpy.asarray, self._variables))

    @property
    def classes(self) -> list[Any] | None:
        """The label of each output, or None for a regression."""
        return self._encoding.classes

    @property
    def columns(self) -> list[str] | None:
        """The features' names in order, if it was trained on a table."""
        return self._encoding.columns

    def outputs(self, x: Any) -> np.ndarray:
        """The model's own outputs, such as logits, for raw examples."""
        x = self._encoding.store(self._checked(x))
        starts = range(0, len(x), _PREDICTION_BATCH)
        return np.concatenate([self._forward(self._variables, x[at : at + _PREDICTION_BATCH]) for at in starts])

    def predict(self, x: Any) -> np.ndarray:
        """Labels as the user wrote them, or regression values, for raw examples."""
        return self._encoding.decode(self.outputs(x))

    @cached_property
    def _forward(self) -> Any:
        apply, encoding = self._network.apply, self._encoding
        return jax.jit(lambda variables, x: encoding.in_label_units(apply(variables, encoding.finish(x), None)[0]))

    def _checked(self, x: Any) -> np.ndarray:
        encoding, shape = self._encoding, self._encoding.input_shape
        if encoding.alphabet and np.asarray(x).dtype.kind == "U":
            return encode_text(np.ravel(x).tolist(), encoding.alphabet, shape[0])
        given = x = in_column_order("predict", x, encoding.columns)
        x = checked_inputs("predict", "x", x)
        if x[0].size != np.prod(shape) or (x.ndim > 2 and len(shape) > 1 and x.shape[1:3] != shape[:2]):
            raise InputError(
                f"predict: the model takes rows of examples of shape {shape}, but x has shape {np.shape(given)}"
            )
        if encoding.pixels and x.dtype.kind == "f" and x.max() <= 1:
            raise InputError("predict: the model was trained on uint8 pixels from 0 to 255; give it those, unscaled")
        if x.dtype == np.uint8 and not encoding.pixels and encoding.tokens is None and len(shape) > 1:
            x = x / 255
        return x.reshape(len(x), *shape)


def build_network(config: Config, encoding: Encoding, module: Any = None) -> Network:
    sample = encoding.finish(encoding.store(np.zeros((1, *encoding.input_shape), np.uint8)))
    shape, sequence = sample.shape[1:], bool(encoding.classes and encoding.label_shape)
    if module is None:
        module = build_module(config.model, shape, encoding.outputs, encoding.tokens, sequence, config.seed)
    try:
        return make_network(module, sample, config.seed, config.model.frozen)
    except InputError:
        raise
    except Exception as error:  # the user's own module can raise anything
        raise InputError(f"model: {type(module).__name__} does not take examples of shape {shape}: {error}") from error


def write_model(folder: RunFolder, model: TrainedModel) -> None:
    import orbax.checkpoint as ocp

    tree, encoding = jax.tree.map(np.asarray, model.variables), model._encoding
    if encoding.mean is not None:
        tree["inputs"] = {"mean": np.array(encoding.mean), "deviation": np.array(encoding.deviation)}
    if encoding.scales_targets:
        tree["targets"] = {"mean": np.array(encoding.target_mean), "deviation": np.array(encoding.target_deviation)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.model, tree, force=True)


def read_model(path: Path) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    folder = RunFolder(path)
    folder.read_manifest()
    if not folder.model.is_dir():
        raise InputError(f"{folder.path}: the run has no model yet; run its train command again to finish it")
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = checkpointer.restore(folder.model)
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise InputError(f"{folder.model}: damaged; run the train command again to rewrite it ({error})") from error
    return {name: part for name, part in tree.items() if name not in ("inputs", "targets")}


def load_model(path: str | Path, model: Any = None) -> TrainedModel:
    """Load the final model of a run folder. If a module was given to `train`, give it here too."""
    folder = RunFolder(Path(path))
    manifest = folder.read_manifest()
    if manifest["own_model"] and model is None:
        raise InputError(f"{folder.path}: its module came from Python; use fedjax_ssp.load_model(folder, module)")
    fields = manifest["encoding"]
    encoding = Encoding(**fields | {name: tuple(fields[name]) for name in ("input_shape", "label_shape")})
    network = build_network(folder.read_config(), encoding, model)
    return TrainedModel(network, with_values(network.start, read_model(folder.path), str(folder.model)), encoding)
