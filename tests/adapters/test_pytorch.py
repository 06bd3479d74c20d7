"""The PyTorch adapter by itself, against plain PyTorch."""

import copy

import numpy as np
import pytest

from fedjax_ssp.adapters import pytorch_scores
from fedjax_ssp.adapters.pytorch import TorchTrainer
from fedjax_ssp.errors import InputError
from tests.adapters.torch_parts import assert_same, convolutional, images, nn, plain_loop, torch

pytestmark = pytest.mark.slow
CROSS_ENTROPY = nn.functional.cross_entropy
SCHEDULERS = torch.optim.lr_scheduler


def with_adam(model, loader=None, schedule=None, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = schedule and schedule(optimizer)
    loader = images() if loader is None else loader
    return TorchTrainer(model, optimizer, loader, CROSS_ENTROPY, scheduler=scheduler, **options)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


@pytest.mark.parametrize("schedule_by", ["epoch", "batch"])
def test_a_steered_rate_multiplies_the_schedule_and_comparing_or_scoring_changes_nothing(schedule_by):
    model = convolutional()
    plain = copy.deepcopy(model)
    trainer = with_adam(model, schedule=halving, schedule_by=schedule_by, test_loader=images())
    optimizer = torch.optim.Adam(plain.parameters(), 0.01 / 4)
    losses = plain_loop(plain, optimizer, images(), 3, **{f"each_{schedule_by}": halving(optimizer).step})
    for job in range(4):
        trainer.scale_learning_rate(1 / 4)
        assert trainer.loss(job) == trainer.loss(job) != trainer.loss(job + 10)
        trainer.evaluate()
        assert trainer.train(3) == pytest.approx(np.mean(losses[3 * job :][:3]))
    assert_same(trainer.get_weights(), plain)


@pytest.mark.parametrize("steps", [0, 4, 6])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_restored_trainer_goes_on_exactly(steps, own_generator):
    def new(seed):
        loader = images(generator=torch.Generator().manual_seed(seed) if own_generator else None)
        return with_adam(convolutional(seed), loader, lambda one: torch.optim.lr_scheduler.LambdaLR(one, np.exp))

    first, second = new(0), new(1)
    if steps:
        first.train(steps)
    second.set_weights(first.get_weights())
    second.set_state(first.get_state())
    assert first.train(7) == second.train(7)
    np.testing.assert_equal(first.get_weights(), second.get_weights())


def test_each_kind_of_weight_is_declared():
    model = nn.Sequential(
        nn.Embedding(5, 3), nn.ConvTranspose1d(3, 4, 2), nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Linear(3, 5, bias=False)
    )
    model[4].weight = model[0].weight
    model[1].bias.requires_grad = False
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("positions", torch.arange(5))
    optimizer = torch.optim.SGD([one for name, one in model.named_parameters() if name != "3.bias"])
    trainer = TorchTrainer(model, optimizer, images(), CROSS_ENTROPY)
    assert trainer.tied == {"4.weight": "0.weight"}
    assert trainer.frozen == {"1.bias", "3.bias", "mask", "positions"}
    assert trainer.statistics == {"2.running_mean", "2.running_var", "2.num_batches_tracked"}
    assert trainer.output_axes == {"0.weight": 1, "1.weight": 1, "3.weight": 0}
    assert_same(trainer.get_weights(), model)


def test_bfloat16_weights_travel_as_they_are():
    model = convolutional().bfloat16()
    trainer = with_adam(model, autocast=True)
    trainer.set_weights(trainer.get_weights() | {"5.bias": np.array([0.5, -2, 3], "bfloat16")})
    assert model[5].bias.tolist() == trainer.get_weights()["5.bias"].tolist() == [0.5, -2, 3]
    assert trainer.train(4) > trainer.train(40)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_job_that_ends_in_nan_does_not_spoil_the_next(optimizer):
    model = convolutional()
    trainer = TorchTrainer(model, optimizer(model.parameters()), images(), CROSS_ENTROPY)
    sound = copy.deepcopy(trainer.get_weights())
    trainer.set_weights(sound | {"5.bias": np.full(3, np.nan, np.float32)})
    assert np.isnan(trainer.train(1))
    trainer.set_weights(sound)
    assert np.isfinite(trainer.train(3))


def test_metrics_of_dict_batches_are_means_over_the_examples():
    model, rows = convolutional(), images().dataset
    loader = torch.utils.data.DataLoader([{"image": x, "label": y, "id": "a"} for x, y in rows], batch_size=7)
    metrics = {"accuracy": lambda outputs, labels: outputs.argmax(1) == labels}
    scores = with_adam(model, loader, test_loader=loader, metrics=metrics).evaluate()
    x, y = rows.tensors
    outputs = model.eval()(x)
    accuracy = (outputs.argmax(1) == y).float().mean().item()
    assert scores == pytest.approx({"examples": 30, "loss": CROSS_ENTROPY(outputs, y).item(), "accuracy": accuracy})


def scores_of(rows, batch, loss, **metrics):
    """Score a model whose outputs are its inputs."""
    model, loader = nn.PReLU(init=1), torch.utils.data.DataLoader(rows, batch)
    return TorchTrainer(model, torch.optim.SGD(model.parameters()), loader, loss, loader, metrics).evaluate()


def sensitivity(outputs, labels):
    return (outputs.argmax(1)[labels == 1] == 1).float().mean()


@pytest.mark.parametrize("batch", [1, 7, 30])
def test_scores_are_those_of_the_whole_test_set_even_if_it_is_sorted(batch, monkeypatch):
    x, y = torch.randn(30, 2, generator=torch.Generator().manual_seed(0)), (torch.arange(30) > 20).long()
    loss, rows = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0])), list(zip(x, y, strict=True))

    def auc(outputs, labels):
        return (outputs[labels == 1, 1][:, None] > outputs[labels == 0, 1]).float().mean().item()

    whole = {"examples": 30, "loss": loss(x, y).item(), "sens": sensitivity(x, y).item()}
    assert scores_of(rows, batch, loss, sens=sensitivity, auc=auc) == pytest.approx(whole | {"auc": auc(x, y)})

    monkeypatch.setattr(pytorch_scores, "MOST_BYTES", 200)
    by_example = scores_of(rows, batch, loss, sens=lambda out, y: torch.where(y == 1, out.argmax(1), torch.nan))
    assert by_example == pytest.approx(whole)
    with pytest.raises(InputError, match="'auc' must return a score for each example"):
        scores_of(rows, 7, loss, auc=auc)


@pytest.mark.parametrize("batch", [1, 2])
def test_scans_of_unequal_shapes_are_scored_one_at_a_time(batch, caplog):
    torch.manual_seed(0)
    scans = [(torch.randn(2, side, 3, 3), torch.randint(2, (side, 3, 3))) for side in (2, 2, 5, 5)]
    scans[0][1].zero_()  # so it has no sensitivity
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))
    voxels = torch.cat([x.flatten(1).T for x, _ in scans]), torch.cat([y.flatten() for _, y in scans])
    each = np.mean([sensitivity(x[None], y[None]).item() for x, y in scans[1:]])
    expected = {"examples": 4, "loss": loss(*voxels).item(), "sens": each}
    assert scores_of(scans, batch, loss, sens=sensitivity) == pytest.approx(expected)
    assert "'sens' is the mean of each example's own" in caplog.text


@pytest.mark.parametrize("part", [True, False], ids=["a part", "the whole"])
def test_a_part_that_is_in_eval_stays_so(part):
    model = convolutional()
    trainer = with_adam(model, test_loader=images())
    (model[1] if part else model).eval()
    modes = [module.training for module in model.modules()]
    trainer.evaluate()
    trainer.loss(0)
    trainer.train(2)
    assert (model[1].running_var == 1).all() == part
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(
    "schedule",
    [
        lambda one: SCHEDULERS.OneCycleLR(one, 0.01, total_steps=10),
        lambda one: SCHEDULERS.CosineAnnealingLR(one, 10),
        lambda one: SCHEDULERS.LambdaLR(one, lambda step: (1 - step / 10) ** 0.9),
        lambda one: SCHEDULERS.SequentialLR(
            one, [SCHEDULERS.LinearLR(one, 0.001), SCHEDULERS.CosineAnnealingLR(one, 5)], [5]
        ),
        halving,
    ],
    ids=["one cycle", "cosine", "power", "sequence", "halving"],
)
def test_a_spent_schedule_neither_fails_nor_climbs_and_is_named_once(schedule, caplog):
    model = convolutional()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    trainer = TorchTrainer(
        model, optimizer, images(), CROSS_ENTROPY, scheduler=schedule(optimizer), schedule_by="batch"
    )
    trainer.train(3)
    assert not caplog.text
    assert np.isfinite(trainer.train(13)) and 0 <= optimizer.param_groups[0]["lr"] < 1e-6
    assert caplog.text.count("its jobs now add little") == 1


def test_rows_that_the_sampler_leaves_out_are_neither_counted_nor_compared():
    rows = images().dataset
    rows.tensors[0][10:] = torch.nan
    loader = torch.utils.data.DataLoader(rows, 4, sampler=torch.utils.data.SubsetRandomSampler(range(10)))
    trainer = with_adam(convolutional(), loader)
    assert trainer.examples == 10 and trainer.evaluate is None
    assert np.isfinite([trainer.loss(seed) for seed in range(20)]).all()


def test_a_stream_trains_without_a_comparison():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(images().dataset)

    loader = torch.utils.data.DataLoader(Stream(), 8)
    with pytest.raises(InputError, match="examples: give"):
        with_adam(convolutional(), loader)
    trainer = with_adam(convolutional(), loader, examples=30)
    assert trainer.loss is None and trainer.train(4) > trainer.train(40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"dice": max}}, "needs a test_loader"),
        ({"schedule_by": "step"}, "schedule_by"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau}, "ReduceLROnPlateau"),
        ({"model": nn.LazyLinear(3)}, "lazy module"),
        ({"loader": torch.utils.data.DataLoader([{"scan": 1, "mask": 2}])}, "Give keys or forward"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        with_adam(**{"model": convolutional()} | options).train(1)


def test_another_models_optimiser_is_refused():
    with pytest.raises(InputError, match="optimizer: should train"):
        TorchTrainer(convolutional(), torch.optim.SGD(convolutional().parameters()), images(), CROSS_ENTROPY)
