"""A small model, its data and a plain loop. A test file that imports this is skipped where PyTorch is absent."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


def convolutional(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(36, 3))


def images(seed=0, **options):
    """Thirty images in four shuffled batches, the last of them short."""
    x = torch.randn(30, 2, 5, 5, generator=torch.Generator().manual_seed(seed))
    rows = torch.utils.data.TensorDataset(x, x[:, 0, 2, 1:4].argmax(1))
    return torch.utils.data.DataLoader(rows, 8, shuffle=True, **options)


def plain_loop(model, optimizer, loader, epochs, each_epoch=None, each_batch=None):
    losses = []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if each_batch:
                each_batch()
        if each_epoch:
            each_epoch()
    return losses


def assert_same(weights, model, tolerance=0):
    assert weights.keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(weights[name], tensor.numpy(), 0, tolerance, err_msg=name, strict=True)
