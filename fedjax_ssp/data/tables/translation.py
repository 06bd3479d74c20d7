"""From a site's own column names, codes and units to a study's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Translation:
    """Codes and units go by the study's names."""

    names: dict[str, str] = field(default_factory=dict)  # the site's own, with the study's
    codes: dict[str, dict[str, str]] = field(default_factory=dict)
    units: dict[str, Sequence[float]] = field(default_factory=dict)  # a factor, and then what is added

    def __bool__(self) -> bool:
        return bool(self.names or self.codes or self.units)

    def in_study(self, name: str) -> str:
        return self.names.get(name, name)

    def at_site(self, names: Iterable[str]) -> list[str]:
        own = {theirs: ours for ours, theirs in self.names.items()}
        return [own.get(name, name) for name in names]
