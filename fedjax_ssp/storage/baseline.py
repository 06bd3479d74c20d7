"""Writes and reads the baseline hazard that is saved with Cox's model."""

from pydantic import TypeAdapter

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.models.baseline import Baseline
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, read_json, write_json

# It lies beside the weights, so that whatever copies or fetches a model takes it along.
_FILE = "baseline_hazard.json"


def write_baseline(folder: RunFolder, baseline: Baseline | None) -> None:
    if baseline:
        write_json(folder.model / _FILE, {"format_version": FORMAT_VERSION, **baseline._asdict()})


def read_baseline(folder: RunFolder) -> Baseline | None:
    path = folder.model / _FILE
    if not path.exists():
        return None
    saved = read_json(path)
    with as_input_error(f"{path}: damaged"):
        baseline = TypeAdapter(Baseline).validate_python([saved[name] for name in Baseline._fields])
        if any(len(hazards) != len(baseline.times) for hazards in [baseline.hazards, *baseline.sites.values()]):
            raise ValueError("it does not have one hazard for each time")
    return baseline
