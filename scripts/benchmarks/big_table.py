"""How long a table of a million rows and 50 columns takes to load, and how much memory."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from task import peak_mib

import fedjax_ssp as fs
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

ROWS = 1_000_000


def write_tables(folder: Path) -> None:
    """40 columns of numbers with six decimals, 8 of five categories, a tenth of them gaps; the label and the device."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    rng, words = np.random.default_rng(0), np.array(["red", "green", "blue", "black", "white"])
    columns = {f"number_{at}": rng.normal(size=ROWS).round(6) for at in range(40)}
    columns |= {f"word_{at}": words[rng.integers(5, size=ROWS)] for at in range(8)}
    gapped = {name: pa.array(values, mask=rng.random(ROWS) < 0.1) for name, values in columns.items()}
    table = pa.table(gapped | {"label": rng.integers(2, size=ROWS), "device": rng.integers(20, size=ROWS)})
    pyarrow.csv.write_csv(table, folder / "table.csv")
    pyarrow.parquet.write_table(table, folder / "table.parquet")
    text = (folder / "table.csv").read_bytes().replace(b",,", b",NA,").replace(b",,", b",NA,")
    (folder / "with_na.csv").write_bytes(text)


def load(path: Path) -> list[str]:
    """From the file to the encoded examples on their devices."""
    started = time.perf_counter()
    prepare(fs.Config(data={"source": str(path)}, model={"name": "linear"}), None, UserCode())
    return [
        path.name,
        f"{path.stat().st_size / 1e6:,.0f}",
        f"{time.perf_counter() - started:.1f}",
        f"{peak_mib():,.0f}",
    ]


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        fresh.submit(write_tables, Path(folder)).result()
        rows = [fresh.submit(load, path).result() for path in sorted(Path(folder).iterdir())]
    print_table(["File", "MB", "Seconds", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
