"""Writes the manual's examples: a file of chats for each of three sites, or a folder of images for each class."""

import argparse
import json
from pathlib import Path

import pandas as pd
from PIL import Image

import fedjax_ssp as fs

SITES = ("north", "south", "west")
CLOTHES = ("top", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def write_chats(table: Path, folder: Path, chats_per_site: int) -> None:
    """Write a file of chats for each site, in which a customer asks and the answer names the right team."""
    rows = pd.read_csv(table).sample(chats_per_site * len(SITES), random_state=0)
    chats = [
        [
            {"role": "user", "content": question},
            {"role": "assistant", "content": f"Thank you. I am passing this to our {intent.replace('_', ' ')} team."},
        ]
        for question, intent in zip(rows.text, rows.category, strict=True)
    ]
    for number, site in enumerate(SITES):
        lines = (json.dumps({"messages": chat}) + "\n" for chat in chats[number :: len(SITES)])
        (folder / f"{site}.jsonl").write_text("".join(lines), encoding="utf-8")


def write_images(folder: Path, count: int) -> None:
    """Write the first images of Fashion-MNIST, with a folder for each class."""
    examples = fs.load_data(fs.Config(data={"source": "fashion_mnist"})).train
    for number, (pixels, label) in enumerate(zip(examples.x[:count], examples.y, strict=False)):
        (folder / CLOTHES[label]).mkdir(exist_ok=True)
        Image.fromarray(pixels[..., 0]).save(folder / CLOTHES[label] / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--chats", type=Path, metavar="TRAIN.csv", help="Banking77's; without it, Fashion-MNIST's images"
    )
    parser.add_argument("--count", type=int, default=400, help="of images, or of each site's chats; default: 400")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    if options.chats:
        write_chats(options.chats, options.folder, options.count)
    else:
        write_images(options.folder, options.count)


if __name__ == "__main__":
    main()
