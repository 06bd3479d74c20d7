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

    def by_device(self, time: int) -> dict[str, list[Any]]:
        """Return columns for `by_device.csv`."""
        return {}

    def files(self) -> dict[str, str]:
        """Return the texts of further files for the run's folder, by name."""
        return {}

    def state(self) -> dict[str, Any]:
        """Return entries for the checkpoint's JSON document."""
        return {}

    def restore(self, document: dict[str, Any]) -> None:
        """Continue from the entries that `state` returned."""
