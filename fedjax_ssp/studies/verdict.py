"""Names the winner of a comparison, and says how certain that result is."""

import math
import statistics

from fedjax_ssp.config import Goal
from fedjax_ssp.report import formatting
from fedjax_ssp.report.formatting import number
from fedjax_ssp.studies.standings import Standings

_ASYNCHRONOUS = {"asp", "fedasync", "fedbuff", "ca2fl", "fadas", "fedcompass", "async_diloco"}


def ranking(standings: Standings) -> list[str]:
    """Return the federated entrants, ordered by median time to the target, then traffic, then final score.

    An entrant that diverged with every seed is left out.
    """

    def sort_key(label: str) -> tuple[float, float, float]:
        time, traffic = (_median(standings, label, figure) for figure in ("time_to_target", "bytes_to_target"))
        return time, traffic, statistics.median(_shortfalls(standings, label))

    undiverged = {outcome.method for outcome in standings.outcomes if not outcome.has_diverged}
    return sorted(
        (label for label in standings.labels if label in undiverged - standings.references.keys()), key=sort_key
    )


def verdict(standings: Standings) -> list[str]:
    """Return the sentences that are printed below the table."""
    if not (ranked := ranking(standings)):
        return _divergences(standings)
    tuned = {method["label"]: method["tuned"] for method in standings.manifest["methods"]}
    lines = [_winner_sentence(standings, ranked), *_caveats(standings, ranked)] if len(ranked) > 1 else []
    lines += _divergences(standings)
    if values := tuned[ranked[0]]:
        lines.append(f"Tuned for {ranked[0]}: " + ", ".join(f"{key} = {value}" for key, value in values.items()) + ".")
    if untuned := [label for label in ranked if not tuned[label]]:
        who = "Nothing was tuned" if untuned == ranked else f"Not tuned: {', '.join(untuned)}"
        lines.append(f"{who}. This compares settings as much as methods; --tune 20 tunes each alike.")
        if not any(outcome.summary["method"] in _ASYNCHRONOUS for outcome in standings.outcomes):
            lines.append(
                "There is no asynchronous rival here, and those are often the fastest. Add ca2fl to --methods."
            )
    return lines


def _divergences(standings: Standings) -> list[str]:
    lines = []
    for label in standings.labels:
        if seeds := [str(run.seed) for run in standings.outcomes if run.method == label and run.has_diverged]:
            lines.append(
                f"{label} diverged on {'seed' if len(seeds) == 1 else 'seeds'} {', '.join(seeds)}. That counts as "
                "missing the target, and the final scores are those of the last sound model."
            )
    return lines


def _winner_sentence(standings: Standings, ranked: list[str]) -> str:
    winner, second = ranked[:2]
    time, second_time = (_median(standings, label, "time_to_target") for label in (winner, second))
    if time == math.inf:
        score = formatting.score_name(standings.goal.score if standings.goal else "loss")
        return f"Winner: {winner}. None reached a target on most seeds, and its final {score} is the best."
    reached = f"Winner: {winner}. It reached the target in {number(time)} s"
    if second_time == math.inf:
        return f"{reached}, and no other method did on most seeds."
    if second_time == time:
        return f"{reached}, as did {second}, which sent no fewer bytes."
    traffic = [formatting.size(_median(standings, label, "bytes_to_target")) for label in (winner, second)]
    return f"{reached} with {traffic[0]}. Next is {second}, in {number(second_time)} s with {traffic[1]}."


def _caveats(standings: Standings, ranked: list[str]) -> list[str]:
    """Return the reasons for which the winner's lead may be chance."""
    winner, *others = ranked
    time = _median(standings, winner, "time_to_target")
    caveats = []
    results = {
        label: _shortfalls(standings, label) if time == math.inf else standings.values(label, "time_to_target")
        for label in ranked
    }
    if len(results[winner]) == 1:
        caveats.append("One seed cannot show how much of that is luck.")
    elif near := [label for label in others if math.inf > min(results[label]) <= max(results[winner])]:
        caveats.append(f"Its lead over {', '.join(near)} is within the seeds' spread.")
    every = max(outcome.metrics[:2][-1]["time"] - outcome.metrics[0]["time"] for outcome in standings.outcomes)
    if near := [label for label in others if _median(standings, label, "time_to_target") - time <= every * 1.001]:
        caveats.append(
            f"Its lead over {', '.join(near)} is within one evaluation, {number(every)} s; lower eval.every."
        )
    return caveats


def _median(standings: Standings, label: str, figure: str) -> float:
    return statistics.median(math.inf if value is None else value for value in standings.values(label, figure))


def _shortfalls(standings: Standings, label: str) -> list[float]:
    """Return, for each seed, by how much the entrant's final score missed the target."""
    goal = standings.goal or Goal("loss", 0)
    outcomes = [outcome for outcome in standings.outcomes if outcome.method == label]
    return [math.inf if outcome.has_diverged else goal.shortfall(outcome.summary) for outcome in outcomes]
