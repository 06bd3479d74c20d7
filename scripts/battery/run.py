"""Runs one half of the battery, and skips each run that `--out` has already. table.py then judges the results."""

from arguments import chosen_runs, shared_parser
from entrants import ENTRANTS, RATE, keys_of
from runs import SEEDS
from tasks import HALVES
from verdicts import shown


def main() -> None:
    parser = shared_parser(__doc__)
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="from 1000 up, on validation data")
    parser.add_argument("--again", action="store_true", help="repeat these seeds' runs, as after a change of the code")
    arguments = parser.parse_args()
    for runs in chosen_runs(arguments, arguments.half):
        for entrant in arguments.entrants:
            keys = keys_of(entrant, runs, dict(arguments.set))
            scores = [shown(runs.task.score, runs.outcome(keys, n, arguments.again).saved) for n in arguments.seeds]
            print(f"{runs.task.name}, {entrant}, rate {keys.get(RATE, 'not given')}:", *scores, flush=True)


if __name__ == "__main__":
    main()
