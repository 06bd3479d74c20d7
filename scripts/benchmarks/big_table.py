"""How long large CSV files take from the disk to encoded examples, beside `pandas.read_csv` alone."""

import argparse
import importlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from task import peak_mib

import fedjax_ssp as fs
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.data.federated import federate

SHAPES = [(250_000, 30), (1_000_000, 30), (2_000, 1_000), (2_000, 4_000)]
LARGEST, IDLE_SECONDS = SHAPES[1], 4


def write_table(path: Path, rows: int, columns: int) -> None:
    """An id, a date and the label. Of the rest, half are measurements, a quarter counts, and a quarter words."""
    rng, words = np.random.default_rng(0), np.array(["red", "green", "blue", "black", "white", "dark, mixed"])

    def column(number: int) -> pd.Series:
        if number % 4 == 2:
            return pd.Series(rng.poisson(40, rows))
        values = words[rng.integers(6, size=rows)] if number % 4 == 3 else rng.normal(100, 15, rows).round(3)
        return pd.Series(values).mask(rng.random(rows) < 0.05)

    frame = pd.DataFrame({f"x{number}": column(number) for number in range(columns - 3)})
    days = np.datetime64("2020-01-01") + rng.integers(2000, size=rows)
    label = np.where(frame.x0 + rng.normal(0, 15, rows) > 115, "ill", "well")
    more = {"patient_id": [f"P{number:07}" for number in range(rows)], "admitted": days, "label": label}
    pd.concat([frame, pd.DataFrame(more)], axis=1).to_csv(path, index=False)


def by_pandas(path: Path) -> None:
    pd.read_csv(path)


def by_us(path: Path) -> None:
    config = fs.Config(data={"source": str(path), "standardise": True})
    federate(fs.load_data(config), config.data, np.ones(20), 0, False, {})


READERS = by_pandas, by_us


def seconds(read: Callable[[Path], None], path: Path) -> float:
    started = time.perf_counter()
    read(path)
    return time.perf_counter() - started


def first_read(read: Callable[[Path], None], path: Path) -> tuple[float, float]:
    """A virtual machine gives idle memory back to its host, so neither reader may find the other's still there."""
    for module in ("fedjax_ssp.exports", "fedjax_ssp.data.sources.table_files"):  # as pandas has been
        importlib.import_module(module)
    time.sleep(IDLE_SECONDS)
    return seconds(read, path), peak_mib()


def later_reads(path: Path, repeats: int) -> list[list[float]]:
    return [[seconds(read, path) for read in READERS] for _ in range(1 + repeats)][1:]


def figures(turns: list[list[float]], cells: int) -> list[str]:
    ours, ratios = statistics.median(turn[1] for turn in turns), [turn[1] / turn[0] for turn in turns]
    spread = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
    return [f"{ours:.2f}", spread, f"{ours / cells * 1e9:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats, lines, spawn = parser.parse_args().repeats, [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for rows, columns in SHAPES:
            fresh.submit(write_table, path := Path(folder, "table.csv"), rows, columns).result()
            shape, turns = f"{rows:,} x {columns:,}", fresh.submit(later_reads, path, repeats).result()
            lines.append([shape, "later", *figures(turns, rows * columns), ""])
            if (rows, columns) == LARGEST:
                firsts = [[fresh.submit(first_read, read, path).result() for read in READERS] for _ in range(repeats)]
                turns = [[taken for taken, _ in turn] for turn in firsts]
                lines.append([shape, "first", *figures(turns, rows * columns), f"{firsts[-1][1][1]:,.0f}"])
    print_table(["Rows x columns", "Read", "Seconds", "Times pandas", "ns a cell", "Peak MiB"], lines)


if __name__ == "__main__":
    main()
