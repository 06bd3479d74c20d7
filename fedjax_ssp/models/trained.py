"""A trained model, which takes raw examples and predicts the user's own labels."""

import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from fedjax_ssp.config import Config
from fedjax_ssp.core.variables import Tree, Variables
from fedjax_ssp.data.dataset import Reader
from fedjax_ssp.data.encoding import Encoding, encode_text
from fedjax_ssp.data.packing import is_record
from fedjax_ssp.data.pixels import are_fractions, are_pixels
from fedjax_ssp.data.sources.arrays import checked_inputs, in_column_order, packed_like
from fedjax_ssp.data.sources.images.decoding import Preprocessing, check_images
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.data.tokens import token_rows, tokenise
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs.paths import local_path, path_or_url
from fedjax_ssp.models import export
from fedjax_ssp.models.baseline import ONNX_NOTE, Baseline
from fedjax_ssp.models.families import Family, family_of
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.ties import example_hashes, first_equal_examples, tied
from fedjax_ssp.models.vit import VisionTransformer
from fedjax_ssp.models.writer import Writer, predicts_next_token

_TABLE_BATCH = 4096
_PREDICTION_BATCH = 256
_PRETRAINED_BATCH = 32
_NEVER_LEFT = "model.personal: these weights have never left the devices. Use the model that each has kept for itself."
_log = logging.getLogger(__name__)


class Personal(NamedTuple):
    """The personal weights of all the devices, before one device is chosen."""

    names: list[str]
    rows: Tree | None  # the weights, with a row for each name; None if they have never left the devices


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A trained model, which takes raw features and predicts your own labels. `train` and `load_model` return one.

    Example:
        >>> model = fs.train(data=fs.from_arrays(x, y), config=config).model
        >>> model.classes, model.predict(x[:3]).shape, model.probabilities(x[:3]).shape
        (['no', 'yes'], (3,), (3, 2))
    """

    _network: Network
    _variables: Variables
    _encoding: Encoding
    _config: Config
    _personal: Personal | None = None  # until a device is chosen
    _translation: Translation = field(default_factory=Translation)  # of a site's own copy, which takes its table
    _unfinished_after: int | None = None  # the updates so far, if its run had not finished
    _baseline: Baseline | None = None  # of Cox's model with `model.risk_at`

    def __repr__(self) -> str:
        parameters = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
        facts = [f"{parameters:,} parameters"]
        if self._config.is_exact_fit:
            facts.insert(0, f"{self._family.name} regression")
        if self._network.of_trainer:
            facts.append("of your own trainer")
        elif self.columns:
            facts.append(f"columns {reprlib.repr(self.columns)}")
        else:
            facts.append(f"input shape {self._encoding.input_shape}")
        if self.classes:
            facts.append(f"classes {reprlib.repr(self.classes)}")
        if self._personal:
            facts.append(f"personal weights for {len(self._personal.names):,} devices")
        if not self.is_finished:
            facts.append(f"of an unfinished run, after {self._unfinished_after:,} updates")
        return f"<TrainedModel: {', '.join(facts)}>"

    @property
    def is_finished(self) -> bool:
        """False for the model that a callback is given, and for one from the checkpoint of an unfinished run."""
        return self._unfinished_after is None

    def _of_unfinished_run(self, updates: int) -> "TrainedModel":
        return replace(self, _unfinished_after=updates)

    def for_device(self, device: str | int) -> "TrainedModel":
        """Return the model with this device's personal weights (`model.personal`), or this site's baseline hazard."""
        if self._baseline:
            return replace(self, _baseline=self._baseline.at_site(str(device)))
        if self._personal is None:
            raise InputError("--device: this model has no personal weights to choose among")
        names, rows = self._personal
        if (name := str(device)) not in names:
            raise InputError(f"--device: the run has no device {name!r}.{suggest(name, names)}")
        if rows is None:
            raise InputError(_NEVER_LEFT)
        variables = self._variables._replace(personal=rows).with_personal_row(names.index(name))
        return replace(self, _variables=variables, _personal=None)

    def _with_personal_weights(self, names: list[str], weights: Tree | None) -> "TrainedModel":
        """Return the model with a row of personal weights for each device, or None if they never left the devices."""
        return replace(self, _personal=Personal(names, weights))

    def _require_whole(self) -> None:
        """Refuse to go on without a device's personal weights, in whose place the model would use untrained ones."""
        if self._network.of_trainer:
            raise InputError("model.trainer: only your own code can run this model. Give it the model's weights.")
        if self._personal and self._personal.rows is None:
            raise InputError(_NEVER_LEFT)
        if self._personal:
            raise InputError(
                f"model.personal: each device has weights of its own. Name one, such as {self._personal.names[0]!r}, "
                "with --device (from Python, model.for_device)."
            )

    @property
    def variables(self) -> dict[str, Any]:
        """Every collection: `params`, and for example `batch_stats`."""
        return self._variables.collections()

    @property
    def params(self) -> dict[str, Any]:
        """The parameters, as a nested dict of arrays."""
        return self.variables["params"]

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """Every array by its name: as your own trainer has it, or else by its path in `variables`."""
        if own := self._network.of_trainer:
            return own.arrays(self._variables, copy=True)
        return {name: np.asarray(array) for name, array in flatten_dict(self.variables, sep="/").items()}

    @cached_property
    def module(self) -> Any:
        """The Flax module with these values: an NNX one in evaluation mode, or a bound Linen one."""
        self._require_whole()
        return self._network.bind(jax.tree.map(jax.numpy.asarray, self._variables))

    @property
    def classes(self) -> list[Any] | None:
        """The label of each output, or None for a regression."""
        return self._encoding.classes

    @property
    def columns(self) -> list[str] | None:
        """The columns that it takes, in order, if it was trained on a table. It derives its other features itself."""
        names = self._encoding.tabular.names
        return names and self._config.expressions.variables.raw_columns(names)

    def outputs(self, x: Any) -> Any:
        """Return the network's outputs, such as logits, for raw examples. A network with several gives them all."""
        self._require_whole()
        if self._encoding.form == "images" and (paths := _as_paths(x)):
            paths = [local_path(path, "predict") for path in paths]
            check_images(paths, self._encoding.rules.is_current)
            return self._in_batches(paths, self._decoded)
        raw = self._raw(x)
        if self._encoding.tabular.columns:
            _log_missing_values(raw, self._encoding.tabular.names or [])
        return self._outputs_of(self._encoding.store(raw))

    def _outputs_of(self, stored: np.ndarray, reader: Reader | None = None) -> Any:
        """Return the outputs for examples that are already encoded, or that `reader` loads."""
        return self._in_batches(stored, reader.read if reader else np.asarray)

    def _in_batches(self, x: Any, load: Callable[[Any], np.ndarray]) -> Any:
        """Run the network in batches. Equal examples get equal outputs, in whichever batch they fall."""
        pretrained = self._network.pretrained
        size = (
            _TABLE_BATCH if self._encoding.tabular.columns else _PRETRAINED_BATCH if pretrained else _PREDICTION_BATCH
        )
        parts, hashes = [], []
        for start in range(0, len(x), size):
            batch = load(x[start : start + size])
            parts.append(jax.device_get(self._forward(batch)))
            hashes.append(example_hashes(batch))
        outputs = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        return tied(outputs, first_equal_examples(np.concatenate(hashes)))

    def predict(self, x: Any) -> Any:
        """Return a prediction for each raw example.

        That is a label as the user wrote it, or a number in the label's unit. For survival, it is the log of a relative
        hazard.
        """
        return self._predictions(self.outputs(x))

    def _predictions(self, outputs: Any) -> Any:
        """Return the predictions for the network's outputs."""
        decoded = self._encoding.decode(outputs)
        return decoded if self._encoding.classes else self._family.inverse_link(decoded)

    @property
    def _family(self) -> Family:
        return family_of(self._encoding, self._config.model.family)

    def probabilities(self, x: Any) -> np.ndarray:
        """Return the probability of each of `classes`, for raw examples."""
        if (probabilities := self._encoding.probabilities(self.outputs(x))) is None:
            raise InputError("probabilities: the model's outputs do not score classes")
        return probabilities

    def risks(self, x: Any) -> np.ndarray:
        """Return each raw example's risk of the event by each time in `model.risk_at`, the earliest first."""
        if self._baseline is None:
            raise InputError("risks: this needs Cox's model, fitted with model.risk_at")
        return self._baseline.risks(self.predict(x))

    def generate(
        self, prompt: str | Sequence[Mapping[str, Any]], max_tokens: int = 100, temperature: float = 0.0, seed: int = 0
    ) -> str:
        """Continue a text or answer a chat, and return the new text alone.

        Args:
            prompt: Text, or a list of messages. A model that was trained on chats takes text as the user's message.
            max_tokens: The most to add. It stops sooner at the model's end of a text or an answer.
            temperature: At 0, each token is the likeliest. Above, it is drawn, and at 1 by the model's own odds.
            seed: Of the draws.
        """
        self._require_whole()
        return self._writer.write(prompt, max_tokens, temperature, seed)

    def export(self, folder: str | Path, format: Literal["peft", "transformers", "onnx"] | None = None) -> None:
        """Write adapters for PEFT, a model for `transformers`, or a table's model as ONNX. Default: what fits."""
        self._require_whole()
        if format not in (None, "peft", "transformers", "onnx"):
            raise InputError(f"export: the format must be peft, transformers or onnx, but is {format!r}")
        if format == "onnx" or (format is None and self._encoding.tabular.columns):
            from fedjax_ssp.models.onnx_graph import table_model

            if self._baseline:
                _log.warning("%s", ONNX_NOTE)
            path, module = path_or_url(folder, "export"), self._network.bind(self._variables)
            graph = table_model(module, self.params, self._encoding, self._family, self._translation, self._config)
            return export.write_files({path.name: graph}, path.parent)
        parts = self._network, jax.device_get(self._variables), self._encoding
        if format == "peft" or (format is None and "lora" in self.params and not self._is_for_images):
            files = export.for_peft(*parts)
        else:
            files = export.for_transformers(*parts, self._config.model.pretrained or self._config.data.tokenizer)
        export.write_files(files, path_or_url(folder, "export"))

    def export_adapter(self, folder: str | Path) -> None:
        """Write a pretrained model's adapters for PEFT, and its head."""
        self.export(folder, "peft")

    @property
    def _is_language_model(self) -> bool:
        return predicts_next_token(self._config, self._encoding)

    @property
    def _is_for_images(self) -> bool:
        return isinstance(self._network.backbone and self._network.backbone.model, VisionTransformer)

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._network, self._variables, self._encoding, self._config)

    @cached_property
    def _forward(self) -> Any:
        apply, encoding = self._network.apply, self._encoding
        forward = jax.jit(lambda variables, x: encoding.in_label_units(apply(variables, encoding.finish(x), None)[0]))
        return partial(forward, jax.device_put(self._variables))

    def _decoded(self, paths: list[Any]) -> np.ndarray:
        """Read image files as the model was trained to see them."""
        pretrained = self._network.pretrained
        how = Preprocessing.of_model(pretrained.name) if pretrained else Preprocessing(self._encoding.input_shape[0])
        return np.stack([how.decode(path) for path in paths])

    def _raw(self, x: Any) -> np.ndarray:
        """Return the examples as the reader of the training data would have given them."""
        encoding, pretrained = self._encoding, None if self._is_for_images else self._network.pretrained
        if (encoding.tabular.columns or encoding.text.column) and (table := self._as_table(x)):
            from fedjax_ssp.data.tables.cells import texts_in
            from fedjax_ssp.data.tables.examples import rows_to_predict
            from fedjax_ssp.data.tables.new_rows import with_models_variables

            if encoding.tabular.columns:
                return rows_to_predict(with_models_variables(table, encoding, self._config), encoding)
            x = texts_in(table, encoding.text.column or "")
        if pretrained and not is_record(x) and np.asarray(x, object).ndim <= 1:
            texts = [x] if isinstance(x, str) else list(x)
            if all(isinstance(text, str) for text in texts):
                return tokenise(pretrained.name, texts, encoding.input_shape[0], encoding.rules)
        if pretrained:
            return token_rows("predict", x, encoding.text.tokens or 0)
        return packed_like("predict", "x", x, encoding.arrays.layout) if encoding.arrays.layout else self._checked(x)

    def _as_table(self, x: Any) -> Any:
        """Return `x` as a table, if it is a data frame or has one cell for each column. Otherwise return None."""
        import pandas as pd

        from fedjax_ssp.data.tables.formats.table import Table, Wanted
        from fedjax_ssp.data.tables.formats.typed import frame_table
        from fedjax_ssp.data.tables.translation import translated

        names = [self._encoding.text.column or ""] if self.columns is None else self.columns
        if isinstance(x, Table):
            return x
        if not isinstance(x, pd.DataFrame):
            rows: np.ndarray = np.ma.filled(np.ma.asarray(x, object), np.nan)
            if not self._encoding.tabular.columns or rows.shape[1:] != (len(names),):
                return None
            x = pd.DataFrame(rows).infer_objects()
        has_names = all(isinstance(name, str) for name in x.columns)
        names = self._translation.at_site(names)
        table = frame_table("predict", x, Wanted(names, {}, [] if has_names else [names]))
        return translated(self._translation, table, self._encoding.tabular.missing)

    def _checked(self, x: Any) -> np.ndarray:
        """Return an array of examples in the model's input shape, or refuse one that does not fit the model."""
        encoding, shape = self._encoding, self._encoding.input_shape
        if encoding.text.alphabet and np.asarray(x).dtype.kind == "U":
            return encode_text(np.ravel(x).tolist(), encoding.text.alphabet, shape[0])
        if self._network.backbone and self._network.backbone.head:  # a decoder takes rows of any length
            return token_rows("predict", x, encoding.text.tokens or 0)
        if self.columns != encoding.tabular.names:
            raise InputError(f"predict: give a data frame, or rows with a cell for each of {self.columns}")
        given = x = in_column_order("predict", x, encoding.tabular.names)
        x = checked_inputs("predict", "x", x)
        if x[0].size != np.prod(shape) or (x.ndim > 2 and len(shape) > 1 and x.shape[1:3] != shape[:2]):
            raise InputError(
                f"predict: the model takes rows of examples of shape {shape}, but x has shape {np.shape(given)}"
            )
        if any(column.categories for column in encoding.tabular.columns or ()):
            raise InputError(f"predict: give a data frame, or rows with a cell for each of {self.columns}")
        if encoding.images.pixels and are_fractions(x):
            raise InputError("predict: the model was trained on pixels from 0 to 255; give it those, unscaled")
        if encoding.images.fractions and are_pixels(x):
            raise InputError("predict: the model was trained on pixels from 0 to 1; divide these by 255")
        was_scaled = (
            x.dtype == np.uint8 and not encoding.images.pixels and encoding.text.tokens is None and len(shape) > 1
        )
        if was_scaled and encoding.rules.reads_literally:
            x = x / 255
        return x.reshape(len(x), *shape)


def _log_missing_values(rows: np.ndarray, columns: list[str]) -> None:
    is_missing = np.isnan(rows)
    if not is_missing.any():
        return
    counts = is_missing.sum(axis=0)
    by_column = [f"{name} {count:,}" for name, count in zip(columns, counts, strict=True) if count]
    _log.info(
        "Missing values filled in: %s, in %s of %s rows (%s).",
        f"{counts.sum():,}",
        f"{is_missing.any(axis=1).sum():,}",
        f"{len(rows):,}",
        ", ".join(by_column),
    )


def _as_paths(x: Any) -> list[Any]:
    """Return `x` as a list of paths, or an empty list if it is anything else."""
    several = x if isinstance(x, list | tuple) else [x]
    return list(several) if all(isinstance(item, str | Path) for item in several) else []
