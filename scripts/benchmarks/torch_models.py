"""The built-in models again, for the peers that use PyTorch."""

import numpy as np
import torch
from task import Task
from torch import nn


def as_tensors(x: np.ndarray, y: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(x).reshape(-1, 1, 28, 28), torch.from_numpy(y)


def build(task: Task) -> nn.Module:
    model = _layers(task.model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            outputs, inputs, *window = layer.weight.shape
            kernel = task.starting_kernel((*window, inputs, outputs))
            if task.model == "lenet" and inputs == 256:  # PyTorch flattens with the channels first
                kernel = kernel.reshape(16, 16, outputs).swapaxes(0, 1).reshape(kernel.shape)
            layer.weight.data = torch.from_numpy(np.moveaxis(kernel, (-1, -2), (0, 1)).copy())
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def _layers(name: str) -> nn.Module:
    if name == "mlp":
        return _dense(784, 200, 200)
    if name == "lenet":
        first, second = ([nn.Conv2d(*sizes, 5), nn.MaxPool2d(2), nn.ReLU()] for sizes in ((1, 6), (6, 16)))
        return nn.Sequential(*first, *second, _dense(256, 120, 84))
    widths = [16] * 4 + [32] * 3 + [64] * 3 if name == "resnet" else [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(_normed(1, widths[0], 3), nn.ReLU(), *map(_Block, widths, widths[1:]), *head)


def _dense(inputs: int, first: int, second: int) -> nn.Module:
    hidden = nn.Linear(inputs, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(second, 10))


def _normed(inputs: int, channels: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, channels, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, channels))


class _Block(nn.Module):
    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        stride = channels // inputs
        self.residual = nn.Sequential(_normed(inputs, channels, 3, stride), nn.ReLU(), _normed(channels, channels, 3))
        self.shortcut = _normed(inputs, channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.residual(x) + self.shortcut(x))
