"""A MONAI 3-D U-Net at three served sites of unequal speed, against pooled training and lockstep `fedavg`."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from monai.data import DataLoader
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet
from own_trainers import TUNING_SEED, served, simulated, slowed, time_to, tuned

from fedjax_ssp import TorchTrainer

KEYS = "image", "label"
# In blocks, since neighbouring scans may be one person's.
TRAINED, VALIDATION, TEST = slice(-70), slice(-70, -40), slice(-40, None)
SITES, POOLED_EPOCHS, MARGIN = 3, 10, 0.02
FASTEST_STEP = 0.012  # seconds, for the simulator
ENTRANTS: dict[str, dict[str, Any]] = {
    "fedavg": {"method.name": "fedavg"},
    "default": {},
    "unsteered": {"method.steer": False, "method.whiten": 4.0},
}
# The best settings that were found on the validation scans.
BEST: dict[str, dict[str, Any]] = {
    "pooled": {"rate": 0.01},
    "fedavg": {"rate": 0.01, "steps": 5},
    "default": {"rate": 0.01, "steps": 2},
    "unsteered": {"rate": 0.01, "steps": 5},
}


@functools.cache
def scan(image: Path) -> dict[str, torch.Tensor]:
    prepare = transforms.Compose(
        [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.NormalizeIntensityd("image"),
            transforms.DivisiblePadd(KEYS, 4),
            transforms.EnsureTyped(KEYS, track_meta=False),
        ]
    )
    return prepare({"image": image, "label": image.parents[1] / "labelsTr" / image.name})


def dice(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return each scan's Dice for the anterior and the posterior part."""
    found = outputs.max(1, keepdim=True).indices
    return compute_dice(one_hot(found, 3), one_hot(labels, 3), include_background=False)


def new_trainer(folder: str, device: int, devices: int, rate: float, seed: int) -> TorchTrainer:
    """Return a site's trainer. With one device it has all the scans, and its rate decays, which scores higher."""
    torch.set_num_threads(1)
    images = sorted(Path(folder, "imagesTr").glob("hippocampus_*.nii.gz"))
    train, scored = (
        [*map(scan, part[device * len(part) // devices : (device + 1) * len(part) // devices])]
        for part in (images[TRAINED], images[VALIDATION if seed == TUNING_SEED else TEST])
    )
    torch.manual_seed(seed)
    model = UNet(3, 1, 3, channels=(8, 16, 32), strides=(2, 2))
    torch.manual_seed(100 * seed + device)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, POOLED_EPOCHS) if devices == 1 else None
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    loader = DataLoader(train, shuffle=True)
    return TorchTrainer(model, optimizer, loader, loss, DataLoader(scored), {"dice": dice}, scheduler=decay)


def site(device: str, data: str) -> Any:
    trainer: Any = new_trainer(device=int(device), devices=SITES, **json.loads(Path(data).read_text()))
    trainer.train = slowed(trainer.train, int(device), SITES)
    trainer.loss = slowed(trainer.loss, int(device), SITES)
    return trainer


def pooled_dice(folder: str, rate: float, seed: int) -> float:
    trainer: Any = new_trainer(folder, 0, 1, rate, seed)
    trainer.train(POOLED_EPOCHS * trainer.examples)
    return trainer.evaluate()["dice"]


def keys_of(entrant: str, steps: int, target: float, limit: float) -> dict[str, Any]:
    stop = {"stop.metrics": {"dice": target}, "stop.time": limit}
    return ENTRANTS[entrant] | {"local.steps": steps, "eval.every": 1.0, **stop}


def tune(folder: str, limit: float) -> dict[str, dict[str, Any]]:
    scores = {rate: pooled_dice(folder, rate, TUNING_SEED) for rate in (0.003, 0.01, 0.03)}
    print(f"Tuning pooled training, Dice by rate: {scores}", flush=True)
    target = max(scores.values()) - MARGIN

    def trial(entrant: str, limit: float, rate: float, steps: int) -> float:
        trainers = [new_trainer(folder, device, SITES, rate, TUNING_SEED) for device in range(SITES)]
        return time_to(simulated(trainers, keys_of(entrant, steps, target, limit), FASTEST_STEP), "dice", target)

    return {"pooled": {"rate": max(scores, key=scores.__getitem__)}} | {
        entrant: tuned(functools.partial(trial, entrant), entrant, limit, rate=(0.01, 0.03, 0.003), steps=(5, 2, 20))
        for entrant in ENTRANTS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it has imagesTr and labelsTr")
    parser.add_argument("--tune", action="store_true", help="find the settings again, on the validation scans")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--limit", type=float, default=120, help="the seconds after which a run is given up")
    options = parser.parse_args()
    if not any(options.folder.glob("imagesTr/hippocampus_*.nii.gz")):
        parser.error(f"{options.folder} has no imagesTr/hippocampus_*.nii.gz")
    folder = str(options.folder.resolve())
    best = tune(folder, options.limit) if options.tune else BEST
    print(f"Settings: {best}", flush=True)
    for seed in options.seeds:
        pooled = pooled_dice(folder, best["pooled"]["rate"], seed)
        target = pooled - MARGIN
        print(f"Seed {seed}: pooled training has a Dice of {pooled:.3f}, so the target is {target:.3f}.", flush=True)
        for entrant in ENTRANTS:
            keys = keys_of(entrant, best[entrant]["steps"], target, options.limit) | {"seed": seed}
            rows, _ = served(
                "hippocampus:site", {"folder": folder, "rate": best[entrant]["rate"], "seed": seed}, SITES, keys
            )
            seconds = time_to(rows, "dice", target)
            print(f"  {entrant}: {seconds:.1f} s to the target; its last Dice is {rows[-1]['dice']:.3f}.", flush=True)


if __name__ == "__main__":
    main()
