"""`protocol.json`: a protocol's plan, its sites, and how far it has come."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedjax_ssp.config import Config, nested
from fedjax_ssp.config.protocol import AnalysisName, Heading
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.storage.folder import FORMAT_VERSION, read_json, write_json

FILE = "protocol.json"


class AnalysisRecord(BaseModel):
    """One analysis. Its results are in the subfolder `name`."""

    name: AnalysisName
    kind: StudyName
    keys: dict[str, Any]  # that differ from their defaults, and can change the result
    of: str | None = None  # the earlier analysis whose model is evaluated
    model: str | None = None  # a digest of the weights of a run folder's model
    data: list[str] = []  # the digests of a rehearsal's files
    is_finished: bool = False

    @property
    def config(self) -> Config:
        return Config(**nested(self.keys))


class Record(BaseModel):
    """The fields of `protocol.json`."""

    format_version: int = FORMAT_VERSION
    heading: Heading
    is_served: bool
    analyses: list[AnalysisRecord]
    invited: list[str] = []
    sites: dict[str, str] = {}  # those that take part, each with its keyed hash of its table
    is_closed: bool = False  # whether the sites have been told that it is over

    @property
    def has_results(self) -> bool:
        return any(analysis.is_finished for analysis in self.analyses)

    @staticmethod
    def read(folder: Path) -> "Record":
        with as_input_error(f"{folder / FILE}: damaged"):
            return Record.model_validate(read_json(folder / FILE))

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump(mode="json"))

    def continuing(self, folder: Path) -> "Record":
        """Return this new record with the progress that the folder has, or refuse a folder with other work."""
        if not (folder / FILE).exists():
            for name in ("report.html", "figures", *(analysis.name for analysis in self.analyses)):
                if (folder / name).exists():
                    raise InputError(f"{folder}: holds {name} but is not a protocol's folder; choose another --out")
            return self
        saved = Record.read(folder)
        if not saved.has_results:
            return self
        if change := self._change_from(saved):
            raise InputError(f"{folder} holds the results of another plan: {change}. Choose another --out.")
        return saved.model_copy(update={"heading": self.heading})

    def _change_from(self, saved: "Record") -> str | None:
        """Return the first difference that matters. A later expiry changes no result."""
        if saved.is_served != self.is_served:
            return "it was served" if saved.is_served else "it was a rehearsal"
        for field in ("title", "purpose", "investigator"):
            if getattr(saved.heading, field) != getattr(self.heading, field):
                return f"its {field} differs"
        names = [analysis.name for analysis in saved.analyses]
        if names != [analysis.name for analysis in self.analyses]:
            return f"its analyses were {', '.join(names)}"
        for was, now in zip(saved.analyses, self.analyses, strict=True):
            changed = [key for key in was.keys | now.keys if was.keys.get(key) != now.keys.get(key)]
            changed += [
                field for field in ("kind", "of", "model", "data") if getattr(was, field) != getattr(now, field)
            ]
            if changed:
                return f"in the analysis {now.name}, {changed[0]} differs"
        return None
