"""The loss and the metrics of a whole PyTorch test set, whatever its batches."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from fedjax_ssp.errors import InputError

with suppress(ModuleNotFoundError):
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

MOST_BYTES = 128 * 2**20  # of outputs and targets, that are held at once
Pair = tuple[Any, Any]  # outputs and targets
_log = logging.getLogger(__name__)


class Scoring:
    """Calls each function once, on all the outputs and targets. If those cannot be joined, it scores them in parts."""

    def __init__(self, functions: Mapping[str, Callable[[Any, Any], Any]]) -> None:
        self._functions = functions
        self._warned: set[str] = set()

    def __call__(self, batches: Iterator[Pair]) -> dict[str, float]:
        held: list[Pair] = []
        size = 0
        for batch in batches:
            if _rows(batch) is None or (held and _shapes(batch) != _shapes(held[0])):
                return self._in_parts(itertools.chain(held, [batch], batches))
            if (size := size + sum(leaf.nbytes for leaf in tree_leaves(batch))) > MOST_BYTES:
                return self._in_parts(itertools.chain(held, [batch], batches))
            held.append(tree_map(torch.clone, batch))  # a compiled model writes over its outputs
        if not held:
            raise InputError("test_loader: it gives no batch")
        whole = tree_map(lambda *leaves: torch.cat([leaf.as_subclass(torch.Tensor) for leaf in leaves]), *held)
        held.clear()
        return {"examples": len(tree_leaves(whole)[0])} | {
            name: _numbers(function(*whole)).nanmean().item() for name, function in self._functions.items()
        }

    def _in_parts(self, batches: Iterable[Pair]) -> dict[str, float]:
        """Score one scan or sequence at a time, and any other outputs a batch at a time."""
        examples = 0
        sums, weights = dict.fromkeys(self._functions, 0.0), dict.fromkeys(self._functions, 0.0)
        for batch in batches:
            rows = _rows(batch)
            examples += (size := rows or len(batch[1]))
            is_split = rows and any(leaf.ndim > 2 for leaf in tree_leaves(batch))
            parts = [tree_map(lambda leaf, i=i: leaf[i : i + 1], batch) for i in range(size)] if is_split else [batch]
            for part, name in itertools.product(parts, self._functions):
                total, weight = self._sum(name, part, size // len(parts))
                sums[name] += total
                weights[name] += weight
        return {"examples": examples} | {name: sums[name] / n if n else math.nan for name, n in weights.items()}

    def _sum(self, name: str, part: Pair, examples: int) -> tuple[float, float]:
        """Return what a part adds above and below the line of a mean."""
        function = self._functions[name]
        values = _numbers(function(*part))
        if name == "loss":  # whose NaN shows divergence, and must stay
            weight = _loss_weight(function, part[1], examples)
            return values.mean().item() * weight if weight else 0.0, weight
        if not values.ndim:
            why = "the test outputs are too large or too unlike to be joined"
            if examples > 1:
                raise InputError(f"metrics: {name!r} must return a score for each example, since {why}")
            if name not in self._warned:
                self._warned.add(name)
                _log.warning("The metric %r is the mean of each example's own, since %s.", name, why)
        return values.nansum().item(), (~values.isnan()).sum().item()


def _rows(batch: Pair) -> int | None:
    """Return the number of examples, if the outputs and the targets are all tensors with a row for each."""
    sizes = {len(leaf) if torch.is_tensor(leaf) and leaf.ndim else None for leaf in tree_leaves(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def _shapes(batch: Pair) -> list[Any]:
    return [leaf.shape[1:] for leaf in tree_leaves(batch)]


def _numbers(scores: Any) -> torch.Tensor:
    if torch.is_tensor(scores):
        return scores.as_subclass(torch.Tensor).cpu().double()
    return torch.as_tensor(scores, dtype=torch.float64)


def _loss_weight(loss: Any, targets: Any, examples: int) -> float:
    """Return what a mean loss has divided by. For cross-entropy, that is the weight of the labels that count."""
    if not isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss) or targets.is_floating_point():
        return examples
    labels = targets[targets != loss.ignore_index].long()
    return len(labels) if loss.weight is None else loss.weight[labels].sum().item()
