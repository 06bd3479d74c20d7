"""A trainer made of a PyTorch module, optimiser, data loader and loss."""

from __future__ import annotations

import copy
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np
from ml_dtypes import bfloat16

from fedjax_ssp.adapters.pytorch_schedule import Schedule
from fedjax_ssp.adapters.pytorch_scores import Scoring
from fedjax_ssp.errors import InputError

with suppress(ModuleNotFoundError):  # whoever has a module to train has PyTorch, and the others may list this class
    import torch

_COMPARED_BATCHES = 1000  # the most from which `loss` picks


class TorchTrainer:
    """A trainer for a PyTorch model, for `fs.train(trainers=...)` and `fs.join`. One step is one batch.

    The model stays on its accelerator. The optimiser keeps its state, and the loader its place, from job to job.

    Args:
        model: A `torch.nn.Module`. A parameter that the optimiser does not train is frozen.
        optimizer: A `torch.optim.Optimizer`.
        loader: A `DataLoader` of `(inputs, targets)`, or of dicts.
        loss: A function of the model's outputs and the targets, which returns the batch's mean loss.
        test_loader: The held-out batches, on which the loss and `metrics` are reported.
        metrics: Functions like `loss`, by name. Each is given the whole test set, and returns its score or each
            example's. Outputs that are too large for that, or of unequal shapes, are given a scan at a time.
        scheduler: A learning-rate scheduler. A steered rate multiplies the scheduled one.
        schedule_by: Whether `scheduler` steps after each `"epoch"` or each `"batch"`.
        keys: Where a dict batch has the inputs and the targets. The default is MONAI's.
        forward: A function of the model and a batch, which returns the outputs and the targets. It replaces `keys`.
        autocast: Compute in bfloat16, under `torch.autocast`.
        examples: The number of training examples. Default: the length of the loader's sampler.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(4, 2)
        >>> loader = torch.utils.data.DataLoader([(torch.ones(4), 1)] * 8, batch_size=4)
        >>> trainer = fs.TorchTrainer(model, torch.optim.Adam(model.parameters()), loader, torch.nn.CrossEntropyLoss())
        >>> trainer.examples, sorted(trainer.get_weights())
        (8, ['bias', 'weight'])
    """

    copies_weights = True

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: Any,
        loss: Callable[[Any, Any], Any],
        test_loader: Any = None,
        metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
        *,
        scheduler: Any = None,
        schedule_by: Literal["epoch", "batch"] = "epoch",
        keys: tuple[str, str] = ("image", "label"),
        forward: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        autocast: bool = False,
        examples: int | None = None,
    ) -> None:
        if metrics and test_loader is None:
            raise InputError("metrics: needs a test_loader")
        if schedule_by not in ("epoch", "batch"):
            raise InputError(f'schedule_by: should be "epoch" or "batch", but is {schedule_by!r}')
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise InputError("scheduler: ReduceLROnPlateau needs a score at each step, and a trainer has none to give")
        self._model, self._optimizer, self._loader, self._loss = model, optimizer, loader, loss
        self._test_loader, self._scoring = test_loader, Scoring({"loss": loss, **(metrics or {})})
        self._scheduler, self._schedule_by = scheduler, schedule_by
        self._keys, self._forward, self._autocast = keys, forward or self._plain_forward, autocast
        self._plain_model = getattr(model, "_orig_mod", model)  # as before `torch.compile`
        self._describe_weights()
        self._factor = 1.0
        self._first_state = {parameter: copy.deepcopy(state) for parameter, state in optimizer.state.items()}

        sampler = getattr(loader, "sampler", None)
        if examples is None and not hasattr(sampler, "__len__"):
            raise InputError("examples: give the number of training examples, since the loader does not know it")
        self.examples = len(loader.sampler) if examples is None else examples
        self._schedule = scheduler and Schedule(scheduler, optimizer, self.examples)
        generators = (getattr(owner, "generator", None) for owner in (loader, sampler))
        self._generators = [torch.default_generator, *filter(None, generators)]
        self._random = self._epoch_random = self._get_random()
        self._epoch: Iterator[Any] | None = None
        self._position = 0

        is_indexed = hasattr(sampler, "__len__") and loader.batch_sampler is not None
        with self._drawing_from(self._random):
            self._compared = list(itertools.islice(loader.batch_sampler, _COMPARED_BATCHES)) if is_indexed else []
        self._sample: tuple[int, Any] | None = None
        self.loss = self._loss_on_sample if is_indexed else None
        self.evaluate = None if test_loader is None else self._evaluate

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the weights. On a CPU they are views of the model's own, as those of `state_dict` are."""
        return {name: _as_numpy(tensor) for name, tensor in self._tensors().items()}

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._tensors().items():
            host = tensor.detach() if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
            np.copyto(_as_numpy(host), weights[name])
            if not tensor.is_cpu:
                tensor.detach().copy_(host)

    def train(self, steps: int) -> float:
        losses = []
        with self._in_mode(training=True), self._drawing_from(self._random):
            for _ in range(steps):
                batch = self._next_batch()
                self._optimizer.zero_grad()
                with self._precision():
                    loss = self._loss(*self._forward(self._model, self._placed(batch)))
                loss.backward()
                self._step()
                losses.append(loss.detach())  # reading it here would make the host wait for the accelerator
            self._random = self._get_random()
        self._mend_optimizer()
        return torch.stack(losses).float().mean().item()

    def scale_learning_rate(self, factor: float) -> None:
        self._factor = factor

    def get_state(self) -> dict[str, np.ndarray]:
        state = {
            "optimizer": self._optimizer.state_dict(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "data": (self._random, self._epoch_random, self._position),
        }
        torch.save(state, file := io.BytesIO())
        return {"torch": np.frombuffer(file.getbuffer(), np.uint8)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        # A schedule that is computed with NumPy leaves NumPy's floats in the state.
        with torch.serialization.safe_globals([np.float64(0).__reduce__()[0], np.dtype, np.dtypes.Float64DType]):
            saved = torch.load(io.BytesIO(state["torch"].tobytes()), "cpu", weights_only=True)
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(saved["scheduler"])
        self._random, self._epoch_random, position = saved["data"]
        self._epoch = None
        self._position = 0
        with self._drawing_from(self._epoch_random):
            for _ in range(position):  # a loader cannot seek
                self._next_batch()

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._plain_model.state_dict(keep_vars=True)

    def _describe_weights(self) -> None:
        """Tell the engine which weights are tied, frozen or running statistics, and how the kernels are laid out."""
        trained = {id(one) for group in self._optimizer.param_groups for one in group["params"] if one.requires_grad}
        transposed = torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d
        inputs_first = *transposed, torch.nn.Embedding, torch.nn.EmbeddingBag
        axes = {id(layer.weight): 1 for layer in self._model.modules() if isinstance(layer, inputs_first)}
        self.tied: dict[str, str] = {}
        self.frozen: set[str] = set()
        self.statistics: set[str] = set()
        self.output_axes: dict[str, int] = {}
        first_names: dict[int, str] = {}
        for name, tensor in self._tensors().items():
            if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise InputError(f"model: {name} is not a tensor with a shape. Call a lazy module once beforehand.")
            if first_names.setdefault(id(tensor), name) != name:
                self.tied[name] = first_names[id(tensor)]
            elif id(tensor) in trained:
                self._device = tensor.device
                if tensor.ndim > 1:
                    self.output_axes[name] = axes.get(id(tensor), 0)
            elif isinstance(tensor, torch.nn.Parameter) or _is_constant(tensor):
                self.frozen.add(name)
            else:
                self.statistics.add(name)
        if not trained or trained - first_names.keys():
            raise InputError("optimizer: should train parameters of the model, and no others")

    def _step(self) -> None:
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * self._factor
        try:
            self._optimizer.step()
        finally:  # most schedulers compute the next rate from this one
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        if self._schedule and self._schedule_by == "batch":
            self._schedule.step()

    def _mend_optimizer(self) -> None:
        """Start the optimiser afresh if its state is not finite, or one bad job would spoil all later ones."""
        moments = [one for state in self._optimizer.state.values() for one in state.values() if torch.is_tensor(one)]
        if not math.isfinite(sum(moment.sum() for moment in moments)):
            self._optimizer.state.clear()
            self._optimizer.state.update({key: copy.deepcopy(state) for key, state in self._first_state.items()})

    def _next_batch(self) -> Any:
        batch = None if self._epoch is None else next(self._epoch, None)
        if batch is None:
            if self._position and self._schedule and self._schedule_by == "epoch":
                self._schedule.step()
            self._epoch_random = self._get_random()
            self._position = 0
            self._epoch = iter(self._loader)
            if (batch := next(self._epoch, None)) is None:
                raise InputError("loader: it gives no batch")
        self._position += 1
        return batch

    def _loss_on_sample(self, seed: int) -> float:
        """Return the training loss of one batch. The seed fixes the batch and the dropout, and nothing is changed."""
        statistics = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        with self._in_mode(training=True), self._drawing_from(self._random), torch.no_grad(), self._precision():
            if self._sample is None or self._sample[0] != seed:  # kept, since augmentations may ignore the seed
                self._seed(seed)
                rows = self._compared[np.random.default_rng(seed).integers(len(self._compared))]
                self._sample = seed, self._loader.collate_fn([self._loader.dataset[row] for row in rows])
            self._seed(seed)
            loss = self._loss(*self._forward(self._model, self._placed(self._sample[1]))).item()
            for buffer, before in statistics:
                buffer.copy_(before)
        return loss

    def _evaluate(self) -> dict[str, float]:
        with self._in_mode(training=False), self._drawing_from(self._random), torch.no_grad(), self._precision():
            return self._scoring(tuple(self._forward(self._model, self._placed(batch))) for batch in self._test_loader)

    def _plain_forward(self, model: torch.nn.Module, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping) and batch.keys() >= set(self._keys):
            batch = [batch[key] for key in self._keys]
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise InputError(f"loader: a batch is neither a pair nor a dict with {self._keys}. Give keys or forward.")
        return model(batch[0]), batch[1]

    def _placed(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return {key: self._placed(part) for key, part in batch.items()}
        if type(batch) in (list, tuple):
            return [self._placed(part) for part in batch]
        return batch.to(self._device) if isinstance(batch, torch.Tensor) else batch

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast)

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        """Train or evaluate for a while. A part that the user has put in `eval()` stays so, unless the whole is."""
        modes = [(module, module.training) for module in self._model.modules()]
        kept = [module for module, was_training in modes if self._plain_model.training and not was_training]
        self._model.train(training)
        for module in kept:
            module.training = False
        try:
            yield
        finally:
            for module, was_training in modes:
                module.training = was_training

    @contextmanager
    def _drawing_from(self, random: list[torch.Tensor]) -> Iterator[None]:
        """Draw from these states for a while, so that trainers in one process do not change each other's batches."""
        outside = self._get_random()
        self._set_random(random)
        try:
            yield
        finally:
            self._set_random(outside)

    def _get_random(self) -> list[torch.Tensor]:
        states = [generator.get_state() for generator in self._generators]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return states

    def _set_random(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)
        if self._device.type != "cpu" and len(states) > len(self._generators):
            torch.get_device_module(self._device).set_rng_state(states[-1], self._device)

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            state = torch.Generator(self._device).manual_seed(seed).get_state()
            torch.get_device_module(self._device).set_rng_state(state, self._device)


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def _is_constant(buffer: torch.Tensor) -> bool:
    """Return whether a buffer is a mask or a table of indices, of which a mean would make no sense."""
    return not buffer.isfinite().all() if buffer.is_floating_point() else buffer.ndim > 0
