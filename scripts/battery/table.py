"""Prints a Markdown table for each target, from the results that run.py has left in `--out`. It trains nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from arguments import chosen_runs, shared_parser
from entrants import RATE, keys_of
from runs import SEEDS, TUNING_SEED, NotRunError, Runs
from tasks import HALVES
from verdicts import Standing, is_within, shortfalls, shown, standing


class Entered(NamedTuple):
    """An entrant's standing in one task, and the rate that it was given."""

    standing: Standing
    rate: float | None


class Target(NamedTuple):
    """That one entrant does not diverge, and ends within so many points of each rival."""

    title: str
    entrant: str
    rivals: Sequence[str]
    points: int
    early_too: bool = False
    beside: Sequence[str] = ()  # shown, but not judged


TARGETS = [
    Target("No rate given: within one point, or 5% of the loss, of the best fixed rate", "auto", ["fixed"], 1),
    Target(
        "A rate 30 times too high: no divergence, and within two points or 10%",
        "high",
        ["fixed"],
        2,
        beside=["high_unsteered"],
    ),
    Target("Against the rivals: within one point or 5%, early and at the end", "auto", ["fedavg", "diloco"], 1, True),
    Target("No rate given, without the comparison", "no_comparison", ["fixed"], 1, beside=["auto"]),
    Target("A rate 30 times too high, without the comparison", "high_no_comparison", ["fixed"], 2, beside=["high"]),
]
Lookup = Callable[[Runs, str], Entered | None]


def entered(seeds: Sequence[int], settings: dict[str, Any], runs: Runs, entrant: str) -> Entered | None:
    """Return an entrant's medians over the seeds, or None unless all have been run."""
    try:
        keys = keys_of(entrant, runs, settings)
        outcomes = [runs.outcome(keys, seed) for seed in seeds]
    except NotRunError:
        return None
    return Entered(standing(runs.task.score, outcomes, runs.task.seconds / 4), keys.get(RATE))


def _cell(score: str, found: Entered | None) -> str:
    if found is None:
        return "not run"
    early, end, diverged = found.standing
    notes = ([f"rate {found.rate:g}"] if found.rate else []) + [f"{diverged} diverged"] * bool(diverged)
    return f"{shown(score, early)} → {shown(score, end)}" + (f" ({'; '.join(notes)})" if notes else "")


def target_rows(target: Target, all_runs: Sequence[Runs], look_up: Lookup) -> Iterator[list[str]]:
    names = [target.entrant, *target.rivals, *target.beside]
    yield ["Task", "Score", *(f"`{name}`" for name in names), "Target"]
    for runs in all_runs:
        score, found = runs.task.score, {name: look_up(runs, name) for name in names}
        rivals = {name: one.standing for name in target.rivals if (one := found[name])}
        verdict = "not run"
        if (ours := found[target.entrant]) and len(rivals) == len(target.rivals):
            missed = shortfalls(score, ours.standing, rivals, target.points, target.early_too)
            verdict = f"**missed**: {', '.join(missed)}" if missed else "met"
        yield [runs.task.name, score, *(_cell(score, one) for one in found.values()), verdict]


def pooled_rows(all_runs: Sequence[Runs], look_up: Lookup, on_validation: bool) -> Iterator[list[str]]:
    yield ["Task", "`auto`", "`fixed`", "Logistic regression", "Target"]
    for runs in all_runs:
        if runs.task.score == "auc":
            ours, pooled, verdict = look_up(runs, "auto"), runs.pooled_auc(on_validation), "not run"
            if ours:
                verdict = "met" if is_within("auc", ours.standing.end, pooled, 1) else "**missed**"
            cells = _cell("auc", ours), _cell("auc", look_up(runs, "fixed")), shown("auc", pooled)
            yield [runs.task.name, *cells, verdict]


def print_table(title: str, rows: Iterator[list[str]]) -> None:
    header = next(rows)
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def main() -> None:
    parser = shared_parser(__doc__)
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    on_validation = min(arguments.seeds) >= TUNING_SEED
    if on_validation != (max(arguments.seeds) >= TUNING_SEED):
        parser.error(f"--seeds: those from {TUNING_SEED} up are scored on other data than those below")
    all_runs = list(chosen_runs(arguments, arguments.half, may_train=False))
    look_up = partial(entered, arguments.seeds, dict(arguments.set))
    print(f"Medians of the seeds {list(arguments.seeds)}, on {'validation' if on_validation else 'test'} data.")
    print("Each cell has the score at a quarter of the run, and then that of the saved model.")
    for target in TARGETS:
        print_table(target.title, target_rows(target, all_runs, look_up))
    print_table(
        "Tables: within 0.01 of pooled logistic regression's AUC", pooled_rows(all_runs, look_up, on_validation)
    )


if __name__ == "__main__":
    main()
