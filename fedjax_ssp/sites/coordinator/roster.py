"""`sites.json`: a served run's sites in the order of their places, and what each has told about its table."""

import json
import secrets
from dataclasses import dataclass, field

from fedjax_ssp.data.tables.summaries import Summary, read_summary
from fedjax_ssp.errors import blaming
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, read_json, write_json
from fedjax_ssp.storage.site_summaries import site_summaries


@dataclass
class Roster:
    names: list[str] = field(default_factory=list)
    summaries: dict[str, Summary] = field(default_factory=dict)
    founders: list[str] = field(default_factory=list)  # whose tables fixed the classes and columns
    run_id: str = field(default_factory=lambda: secrets.token_hex(16))
    with_model: list[str] = field(default_factory=list)  # that have the final one
    is_saved: bool = False

    def note_model(self, names: list[str]) -> None:
        self.is_saved, self.with_model = self.is_saved and names == self.with_model, names

    def sizes(self) -> list[int]:
        """0 for a site that has not come yet."""
        return [self.summaries[name].training_examples if name in self.summaries else 0 for name in self.names]

    def save(self, folder: RunFolder) -> None:
        if not self.is_saved:
            kept = {key: getattr(self, key) for key in ("run_id", "names", "founders", "with_model", "summaries")}
            write_json(folder.sites, {"format_version": FORMAT_VERSION, **kept})
            self.is_saved = True

    @staticmethod
    def read(folder: RunFolder) -> "Roster":
        if not folder.sites.exists():
            return Roster()
        saved = read_json(folder.sites)
        with blaming(f"{folder.sites}: damaged"):
            summaries = {name: read_summary(json.dumps(one)) for name, one in site_summaries(saved).items()}
            if not set(saved["founders"]) <= summaries.keys() <= set(saved["names"]):
                raise ValueError("its lists do not match")
            return Roster(
                saved["names"], summaries, saved["founders"], saved["run_id"], saved["with_model"], is_saved=True
            )
