"""`sites.json`: a served run's sites in the order of their places, and the summary that each has sent of its table."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from fedjax_ssp.config import KEYS
from fedjax_ssp.data.tables.schema.file_summary import Summary, read_summary
from fedjax_ssp.errors import as_input_error
from fedjax_ssp.legacy.site_summaries import site_summaries
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, read_json, write_json
from fedjax_ssp.storage.weights import read_weights, write_weights
from fedjax_ssp.trainers.description import Description, read_description
from fedjax_ssp.trainers.weights import Arrays


@dataclass
class Roster:
    """Change it only through its methods, which note that it must be saved."""

    names: list[str] = field(default_factory=list)
    summaries: dict[str, Summary] = field(default_factory=dict)
    founders: list[str] = field(default_factory=list)  # the first sites, whose tables fixed the classes and columns
    run_id: str = field(default_factory=lambda: secrets.token_hex(16))
    with_model: list[str] = field(default_factory=list)  # the sites that have the final model
    # The values, as the sites have approved them, of the keys that slow links or their trainers have changed since.
    before_links: dict[str, Any] = field(default_factory=dict)
    # Where the sites bring their own trainers: what each has said of its own, and the weights that the first has sent.
    trainers: dict[str, Description] = field(default_factory=dict)
    first_weights: Arrays = field(default_factory=dict)
    is_saved: bool = False

    def expect(self, names: list[str]) -> None:
        """Replace the sites of a run that has not started."""
        self.names = names
        self.is_saved = False

    def found(self, summaries: dict[str, Summary]) -> None:
        """Note the sites with which the run starts."""
        self.summaries = summaries
        self.founders = list(summaries)
        self.is_saved = False

    def add_site(self, name: str) -> None:
        self.names.append(name)
        self.is_saved = False

    def add_summary(self, name: str, summary: Summary) -> None:
        """Note a late site's summary. A site that comes back keeps its first one."""
        if name not in self.summaries:
            self.summaries[name] = summary
            self.is_saved = False

    def note_keys_before_links(self, keys: dict[str, Any]) -> None:
        self.before_links = keys | self.before_links
        self.is_saved = False

    def note_trainer(self, name: str, description: Description) -> None:
        """A site that comes back keeps its first description."""
        if name not in self.summaries:
            self.trainers[name] = description
            self.is_saved = False

    def note_first_weights(self, weights: Arrays) -> None:
        self.first_weights = weights

    def note_model(self, names: list[str]) -> None:
        if names != self.with_model:
            self.with_model = names
            self.is_saved = False

    def sizes(self) -> list[int]:
        """Return each site's number of training examples, which is 0 until it has come."""
        return [self.summaries[name].training_examples if name in self.summaries else 0 for name in self.names]

    def save(self, folder: RunFolder) -> None:
        if self.is_saved:
            return
        document = {
            "format_version": FORMAT_VERSION,
            "run_id": self.run_id,
            "names": self.names,
            "founders": self.founders,
            "with_model": self.with_model,
            "summaries": self.summaries,
        }
        if self.first_weights:
            document["trainers"] = self.trainers
            if not folder.sites.exists():
                write_weights(folder.first_weights, self.first_weights)
        write_json(folder.sites, document | ({"before_links": self.before_links} if self.before_links else {}))
        self.is_saved = True

    @staticmethod
    def read(folder: RunFolder) -> "Roster":
        if not folder.sites.exists():
            return Roster()
        saved = read_json(folder.sites)
        with as_input_error(f"{folder.sites}: damaged"):
            summaries = {name: read_summary(json.dumps(fields)) for name, fields in site_summaries(saved).items()}
            if not set(saved["founders"]) <= summaries.keys() <= set(saved["names"]):
                raise ValueError("its lists do not match")
            before_links = dict(saved.get("before_links", {}))
            if not all(key in KEYS and KEYS[key].holds == "value" for key in before_links):
                raise ValueError("before_links has other keys than those of links")
            lists = saved["names"], summaries, saved["founders"], saved["run_id"], saved["with_model"]
            trainers = {name: read_description(fields) for name, fields in saved.get("trainers", {}).items()}
            first = read_weights(folder.first_weights, trainers[saved["founders"][0]].weights) if trainers else {}
            return Roster(*lists, before_links, trainers, first, is_saved=True)
