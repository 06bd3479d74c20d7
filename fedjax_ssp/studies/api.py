"""`compare`, `plan` and `figures` for Python programs."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_ssp.config import Config, checked_config, load_config, read_toml
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.errors import as_input_error
from fedjax_ssp.inputs.paths import path_or_url
from fedjax_ssp.models.objective import Augmentation, Measure
from fedjax_ssp.report.writing import read_run_page
from fedjax_ssp.run.callback import Callback
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.idle_keys import refuse_idle_keys
from fedjax_ssp.setup.methods import MethodFactory
from fedjax_ssp.setup.optimizer import Optimizer
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.in_buckets import output_folder, results_folder
from fedjax_ssp.studies import planning
from fedjax_ssp.studies.page import comparison_page
from fedjax_ssp.studies.python_methods import labels_and_definitions
from fedjax_ssp.studies.standings import MANIFEST, Standings
from fedjax_ssp.trainers.protocol import Trainer

if TYPE_CHECKING:  # these are slow to import
    import pandas as pd
    from matplotlib.figure import Figure


def compare(
    model: Any = None,
    data: Dataset | Frames | None = None,
    config: Config | None = None,
    *,
    methods: Sequence[str | MethodFactory] | Mapping[str, str | MethodFactory] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    tune: int | None = None,
    out: str | Path | None = None,
    loss: Measure | None = None,
    optimizer: Optimizer | None = None,
    metrics: Mapping[str, Measure] | None = None,
    params: Any = None,
    augment: Augmentation | None = None,
    callback: Callback | None = None,
    trainers: Callable[..., Trainer] | None = None,
) -> "pd.DataFrame":
    """Train several methods on the same data, fleet and seeds, and return a row for each method and seed.

    The time, bytes and steps to a target that was not reached are infinite. The table's `attrs` has four entries:
    `verdict` is a text that names the winner, `best` is the winner's config, and `by_device` has a record for each
    device in each run. `curves` is a data frame with every run's metrics, after the columns `method` and `seed`.

    Args:
        model, data, config, loss, optimizer, metrics, params, augment: As in `train`.
        methods: Names of methods, `pooled`, `alone`, entries of `compare.settings`, or functions as `train` takes for
            `method`. A dict gives each a label. Default: `compare.methods`.
        seeds: Each method is run once with each seed.
        tune: The number of tuning trials for each method. A method with no search space gets a built-in one.
        out: A folder to write, or its URL. If it holds an unfinished comparison, that is continued.
        callback: As in `train`, for each reported run. Its rows also have `method` and `seed`.
        trainers: A function that makes your own `Trainer` for a `device`, in place of `model` and `data`.

    Example:
        >>> fs.compare(config=config, methods=["ssp", "fedavg"], seeds=[0])["method"].tolist()
        ['ssp', 'fedavg']
    """
    from fedjax_ssp.studies import comparison
    from fedjax_ssp.studies.table import table_of

    user_code = UserCode(model, loss, optimizer, metrics, params, augment, trainers=trainers)
    labels, definitions = (None, {}) if methods is None else labels_and_definitions(methods)
    config = comparison.with_tuning(checked_config(config), tune)
    with (
        tempfile.TemporaryDirectory() as scratch,
        output_folder(path_or_url(scratch if out is None else out, "out"), config) as folder,
    ):
        seeds = _list_of(int, seeds, "seeds")
        standings = comparison.compare(config, data, user_code, labels, seeds, folder, None, callback, definitions)
        best_file = folder / comparison.BEST
        best = load_config(None, read_toml(best_file, warn=False)) if best_file.exists() else None
    return table_of(standings, best)


def _list_of(kind: type, given: Any, name: str) -> list[Any]:
    with as_input_error(f"{name}: expected a list of {kind.__name__}"):
        return [*map(kind, given)]


def plan(
    model: Any = None,
    data: Dataset | Frames | None = None,
    config: Config | None = None,
    *,
    thresholds: Sequence[int] | None = None,
    loss: Measure | None = None,
    method: MethodFactory | None = None,
    memory: bool = False,
) -> "pd.DataFrame":
    """Return the utilisation, waiting and traffic for each threshold, without training.

    Under differential privacy, the table's `attrs["budgets"]` lists the steps that each device can afford.

    Args:
        model, data, config, loss, method: As in `train`.
        thresholds: The staleness thresholds to try. Default: 1, 2, 3, 4, 8 and the config's.
        memory: Whether to compile the run's programs, and put the bytes that each accelerator needs in
            `attrs["memory"]`.

    Example:
        >>> fs.plan(config=config, thresholds=[2])["method"].tolist()
        ['nowait_plus', 'ssp']
    """
    import pandas as pd

    experiment = prepare(checked_config(config), data, UserCode(model, loss, method=method), weightless=True)
    refuse_idle_keys(experiment)
    table = pd.DataFrame(
        planning.plan(experiment, None if thresholds is None else _list_of(int, thresholds, "thresholds"))
    )
    if budgets := planning.budget_rows(experiment):
        table.attrs["budgets"] = budgets
    if memory:
        table.attrs["memory"] = planning.memory(experiment)
    return table


def figures(run: Result | str | Path) -> dict[str, "Figure"]:
    """Return the report's Matplotlib figures by name.

    Args:
        run: A result, or the folder of a run or a comparison. A result has timelines only if it was given `out`.

    Example:
        >>> "confusion" in fs.figures(fs.train(config=config))
        True
    """
    from fedjax_ssp.report import pages

    if isinstance(run, Result) and run._folder is None:
        if run.coefficients:
            return pages.Page("", pages.regression_sections(run.summary, run._curves)).figures
        sections = [*pages.progress_sections(run.summary, run.metrics), *pages.curve_sections(run._curves)]
        return pages.Page("", sections).figures
    with results_folder(str(run._folder) if isinstance(run, Result) else run) as folder:
        is_comparison = (folder.path / MANIFEST).is_file()
        return (comparison_page(Standings.read(folder.path)) if is_comparison else read_run_page(folder)).figures
