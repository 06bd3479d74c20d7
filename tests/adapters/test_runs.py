"""Whole runs with the PyTorch adapter, against a plain PyTorch loop and against Flax."""

import copy

import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import fedjax_ssp as fs
from tests.adapters.torch_parts import assert_same, convolutional, images, nn, plain_loop, torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_accelerator")]


def trainer_of(model, loader):
    return fs.TorchTrainer(model, torch.optim.Adam(model.parameters(), 0.01), loader, nn.functional.cross_entropy)


def test_one_device_under_fedavg_equals_the_plain_loop_even_if_resumed(tmp_path):
    for updates in (2, 4):
        model = convolutional()
        config = fs.Config(method={"name": "fedavg"}, local={"steps": 3}, stop={"updates": updates})
        result = fs.train(trainers=[trainer_of(model, images())], config=config, out=tmp_path)
    plain = convolutional()
    plain_loop(plain, torch.optim.Adam(plain.parameters(), 0.01), images(), epochs=3)
    assert_same(result.weights, plain, 1e-6)


def test_a_linear_model_agrees_with_flax_under_the_default_method():
    # Each device's batch is all its rows, so both sides have the same batches.
    rng, device = np.random.default_rng(0), np.repeat(range(3), [10, 20, 30])
    x = rng.normal(size=(60, 5)).astype(np.float32)
    y = (x @ rng.normal(size=(5, 3)) + rng.normal(size=(60, 3))).argmax(1)
    flax_model, model = nnx.Linear(5, 3, rngs=nnx.Rngs(0)), nn.Linear(5, 3)
    model.load_state_dict({"weight": torch.tensor(np.array(flax_model.kernel[...]).T), "bias": torch.zeros(3)})

    def trainer(number):
        own, rows = copy.deepcopy(model), list(zip(x[device == number], y[device == number], strict=True))
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        return fs.TorchTrainer(own, optimizer, torch.utils.data.DataLoader(rows, 32), nn.CrossEntropyLoss())

    keys = {"stop.updates": 24}
    ours = fs.train(trainers=[*map(trainer, range(3))], config=fs.load_config(None, keys))
    config = fs.load_config(None, keys | {"local.learning_rate": 0.1, "data.standardise": False})
    theirs = fs.train(flax_model, fs.from_arrays(x, y, device=device, test=(x, y)), config)
    assert ours.summary["replacements"] == theirs.summary["replacements"] > 0
    # Orthogonalising amplifies rounding errors in the one direction that softmax ignores, so compare the chances.
    chances = softmax(x @ ours.weights["weight"].T + ours.weights["bias"], axis=1)
    expected = softmax(x @ theirs.params["kernel"] + theirs.params["bias"], axis=1)
    np.testing.assert_allclose(chances, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_saved_model_loads_with_tied_and_frozen_weights(dtype, tmp_path):
    from safetensors.torch import load_file

    def new_model(seed):
        model = convolutional(seed).extend([nn.Linear(3, 3), nn.Linear(3, 3)]).to(dtype)
        model[7].weight = model[6].weight
        model[0].weight.requires_grad = False
        return model

    def trainer(device):
        model, loader = new_model(device), images(device)
        optimizer, narrow = torch.optim.Adam(model.parameters(), 0.01), dtype == torch.bfloat16
        return fs.TorchTrainer(model, optimizer, loader, nn.CrossEntropyLoss(), loader, autocast=narrow)

    config = fs.Config(data={"devices": 2}, fleet={"spread": 2}, stop={"updates": 12})
    result = fs.train(trainers=trainer, config=config, out=tmp_path)
    model = new_model(5)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(model[0].weight, new_model(0)[0].weight)
    x, y = map(torch.cat, zip(*(images(device).dataset.tensors for device in range(2)), strict=True))
    loss = nn.functional.cross_entropy(model.eval()(x.to(dtype)).float(), y).item()
    assert loss == pytest.approx(result.summary["loss"], rel=1e-5 if dtype == torch.float32 else 1e-2)
    assert loss < 0.8 * result.metrics[0]["loss"]


def test_monais_u_net_reports_its_dice_from_dict_batches():
    monai = pytest.importorskip("monai")

    def dice(outputs, labels):
        return monai.metrics.compute_dice(outputs > 0, labels)

    torch.manual_seed(0)
    scans = [{"image": monai.data.MetaTensor(scan), "label": scan > 0} for scan in torch.randn(8, 1, 4, 4, 4)]
    loader = monai.data.DataLoader(scans, batch_size=2, shuffle=True)
    model, loss = monai.networks.nets.UNet(3, 1, 1, (8, 8), (2,)), monai.losses.DiceLoss(sigmoid=True)
    trainer = fs.TorchTrainer(model, torch.optim.Adam(model.parameters(), 0.01), loader, loss, loader, {"dice": dice})
    result = fs.train(trainers=[trainer], config=fs.Config(stop={"metrics": {"dice": 0.9}, "updates": 40}))
    assert result.summary["stopped_by"] == "dice" and result.metrics[0]["dice"] < 0.7
