"""Pins the models that a run takes from the hub, so that a later upload there does not change the run."""

from typing import Any

from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.inputs import hub

# The keys that can name a model on the hub, each with a file that such a model must have.
_REQUIRED_FILE = {"model.pretrained": "config.json", "data.tokenizer": "tokenizer.json"}


def hub_models(config: Config) -> dict[str, str]:
    """Return the names of the config's models that come from the hub, by key."""
    keys = flatten(config)
    return {key: keys[key] for key in _REQUIRED_FILE if keys[key] and not hub.is_folder(keys[key])}


def with_revisions(config: Config, earlier: dict[str, Any] | None) -> Config:
    """Return the config with each hub model named as `NAME@COMMIT`. A continued run keeps the commit it began with."""
    if earlier and "hub_models" not in earlier:  # its sites approved, and its devices saved, the plain names
        return config
    pinned = {}
    for key, name in hub_models(config).items():
        repository, revision = hub.split_revision(name)
        began_with = earlier["hub_models"].get(key, "") if earlier else ""
        if revision is None and began_with.partition("@")[0] == repository:
            pinned[key] = began_with
        else:
            pinned[key] = f"{repository}@{hub.commit_of(name, _REQUIRED_FILE[key], key)}"
    return with_keys(config, pinned)
