"""The hooks through which a run on real machines adds its own work to the host loop."""

from typing import Any

from fedjax_ssp.storage.writer import RunWriter


class RunPart:
    """Work that `deploy/` or `sites/` appends to `Run.parts`. A method that a part leaves out does nothing."""

    def settle(self, writer: RunWriter | None) -> None:
        """Act at the start of the run, and after the events of each moment have been played."""

    def finish(self) -> None:
        """Act when training is over, before the last evaluation."""

    def summary(self, time: int) -> dict[str, Any]:
        """Return entries for `summary.json`. They replace the run's own entries of the same names."""
        return {}

    def files(self) -> dict[str, str]:
        """Return the texts of further files for the run's folder, by name."""
        return {}
