"""Tries a candidate for the defaults on the tuning half, with validation data and the tuning seed.

A task's line gives each entrant's score at an eighth, a quarter and half of the run, and that of its saved model.
A steered entrant is always run afresh, and its learning rates at those times follow in brackets.
"""

from arguments import chosen_runs, shared_parser
from entrants import RATE, STEERED, TUNED, keys_of
from runs import TUNING_SEED
from verdicts import is_within, shown


def main() -> None:
    parser = shared_parser(__doc__)
    parser.add_argument("--entrants", nargs="*", choices=STEERED, default=["auto", "high"])
    arguments = parser.parse_args()
    for runs in chosen_runs(arguments, "tuning"):
        task, parts, saved = runs.task, [], {}
        times = [task.seconds / part for part in (8, 4, 2, 1)]
        for entrant in (*TUNED, *arguments.entrants):
            keys = keys_of(entrant, runs, dict(arguments.set))
            outcome = runs.outcome(keys, TUNING_SEED, again=entrant in STEERED)
            saved[entrant] = outcome.saved
            scores = [*map(outcome.score_at, times[:-1]), outcome.saved]
            words = [f"{entrant}@{keys[RATE]}" if RATE in keys else entrant, *(shown(task.score, s) for s in scores)]
            if entrant in STEERED:
                rates = " ".join(f"{outcome.learning_rate[outcome.row_at(time)]:.2g}" for time in times)
                is_met = is_within(task.score, outcome.saved, saved["fixed"], 2 if entrant.startswith("high") else 1)
                words += [f"[{rates}]", "met" if is_met else "MISSED"]
            parts.append(" ".join(words))
        if task.score == "auc":
            parts.append(f"logistic {runs.pooled_auc(on_validation=True):.3f}")
        print(f"{task.name} ({task.score}):", " | ".join(parts), flush=True)


if __name__ == "__main__":
    main()
