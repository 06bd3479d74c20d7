"""The host's side of a feature. The run calls each of its parts, and knows nothing of what they do."""

from typing import Any

from fedjax_ssp.storage.writer import RunWriter


class RunPart:
    def settle(self, writer: RunWriter | None) -> None:
        """Called at the start, and once each moment's events have been played."""

    def failure(self) -> str | None:
        """A reason to stop. It is asked at each evaluation."""
        return None

    def finish(self) -> None:
        """The training is over."""

    def explain(self, stopped_by: str, when: str) -> None:
        """Raise a `RunError` or warn, if the stop is this part's doing. The results have been saved."""

    def summary(self, time: int) -> dict[str, Any]:
        return {}

    def by_device(self, time: int) -> dict[str, list[Any]]:
        """More columns."""
        return {}

    def files(self) -> dict[str, str]:
        return {}

    def state(self) -> dict[str, Any]:
        """More keys for the checkpoint's document."""
        return {}

    def restore(self, document: dict[str, Any]) -> None:
        pass
