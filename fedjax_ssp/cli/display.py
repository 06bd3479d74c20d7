"""What the commands print. Text from users is never read as Rich markup."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from fedjax_ssp.api import Progress
from fedjax_ssp.cli import log_handler
from fedjax_ssp.config import PrivacyConfig
from fedjax_ssp.inputs.text import for_terminal
from fedjax_ssp.report.formatting import number, percent, size, summary_rows
from fedjax_ssp.report.statistics_text import coefficient_table, further_tables, regression_rows
from fedjax_ssp.run.state import Result

_MAX_DEVICES = 100
_MAX_TERMS = 60


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Progress]:
    """Yield a function that updates a progress bar with the fraction done and the latest row of metrics."""
    text = progress.TextColumn("{task.description}", markup=False)
    columns = (text, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
    bar = progress.Progress(*columns, console=log_handler.console, disable=not shown, refresh_per_second=4)
    task = bar.add_task(title, total=None)

    def update(fraction: float | None, row: dict[str, Any]) -> None:
        # Started late, so that a refused run shows no bar.
        bar.start()
        score = f"accuracy {percent(row['accuracy'])}" if row.get("accuracy") else f"loss {number(row.get('loss'))}"
        score = f"AUC {number(row['auc'])}" if row.get("auc") else score
        description = row.get("activity") or f"{title}, {score}"
        bar.update(
            task, description=for_terminal(description), total=None if fraction is None else 1, completed=fraction
        )

    try:
        yield update
        bar.update(task, total=1, completed=1)
    finally:
        if bar.live.is_started:
            bar.stop()


def print_table(header: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=header is not None, pad_edge=False)
    for column, title in enumerate(header or [""] * len(rows[0])):
        table.add_column(title, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(for_terminal, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def print_result(result: Result) -> None:
    print_table(None, regression_rows(result.summary) if result.coefficients else summary_rows(result.summary))
    if 0 < len(result.coefficients) <= _MAX_TERMS:
        print_table(*coefficient_table(result.coefficients, result.summary["family"]))
        for header, rows in further_tables(result.tables, result.summary["family"]):
            if len(rows) <= _MAX_TERMS:
                print_table(header, rows)


def print_plan(rows: Sequence[Mapping[str, Any]]) -> None:
    def cells(row: Mapping[str, Any]) -> list[str]:
        counts = [str(row["threshold"] or "-"), number(row["time"]), f"{row['updates']:,}", f"{row['extra_steps']:,}"]
        shares = [percent(row["utilisation"]), percent(row["waiting"])]
        return [row["method"], *counts, *shares, size(row["bytes_up"]), size(row["bytes_down"])]

    header = ["Method", "Threshold", "Time (s)", "Updates", "Extra steps", "Utilisation", "Waiting", "Up", "Down"]
    print_table(header, [cells(row) for row in rows])


def print_memory(memory: Mapping[str, Any]) -> None:
    lanes, micro_batch = memory["lanes"], memory["micro_batch"]
    parts = {
        "frozen": "Frozen weights",
        "server": "The global model and the server's state",
        "devices": "The devices' states and updates",
        "examples": "Examples",
        "job": "Working memory of " + (f"{lanes} jobs side by side" if lanes > 1 else "a job"),
        "server_step": "Working memory of the server's step",
        "total": "In all, with the larger working memory",
        "limit": "The accelerator has",
        "on_host": "Waiting on the host",
    }
    how = f"the {memory['executor']} executor" + (f" and micro-batches of {micro_batch}" if micro_batch else "")
    print(f"The memory of each accelerator ({memory['accelerators']} of kind {memory['kind']}), with {how}:")
    print_table(None, [[title, size(memory[name])] for name, title in parts.items() if memory[name]])


def print_budgets(rows: Sequence[Mapping[str, Any]], privacy: PrivacyConfig) -> None:
    """Print what each device's privacy budget pays for. Of a large fleet, print an even sample."""
    title = f"What each device can afford at epsilon {privacy.epsilon:g} and delta {privacy.delta:g}"
    if len(rows) > _MAX_DEVICES:
        title += f", for {_MAX_DEVICES} of the {len(rows):,}"
        ordered = sorted(rows, key=lambda row: (row["steps"], row["noise"], row["examples"]))
        rows = [ordered[index * (len(ordered) - 1) // (_MAX_DEVICES - 1)] for index in range(_MAX_DEVICES)]
    print(f"{title}:")
    header = ["Device", "Examples", "Noise", "Steps" if privacy.level == "example" else "Updates"]
    cells = [[str(row["device"]), number(row["examples"]), number(row["noise"]), number(row["steps"])] for row in rows]
    print_table(header, cells)
