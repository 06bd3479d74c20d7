"""The few keys that a coordinator may change after the approval, because it has found the links to be slow."""

from typing import Any

from fedjax_ssp.config import Config, flatten
from fedjax_ssp.config.hashed import approved_values
from fedjax_ssp.disclosure.studies.train import ON_SLOW_LINKS
from fedjax_ssp.errors import Declined
from fedjax_ssp.methods import LINK_KEYS, METHODS

_LIMITS_EXTRA_JOBS = "method.allowance"  # on the server; it comes with them


def keys_set_for_links(approved: Config, resolved: Config, words: str) -> dict[str, Any]:
    """Return the keys in which `resolved` differs. Raise `Declined` unless the approval's `words` allow them all."""
    before, after = flatten(approved), flatten(resolved)
    covered = approved_values(approved) | approved_values(resolved)
    changed = {key: after[key] for key in covered if after[key] != before[key]}
    if resolved.data != approved.data or not all(_may_follow_links(approved, *change) for change in changed.items()):
        raise Declined("the coordinator has changed its config since this site read its table")
    if changed and f"- {ON_SLOW_LINKS.title}." not in words:
        raise Declined(
            "this site approved the study under an earlier release, which did not adapt it to slow links. To ask for "
            f"a new approval, set {' and '.join(changed)} in the config"
        )
    return changed


def _may_follow_links(approved: Config, key: str, value: Any) -> bool:
    recipe = METHODS.get(approved.method.name)
    if not (recipe and recipe.follows_links):
        return False
    if key in LINK_KEYS:  # only to switch on what was off
        return not approved.method.overlap if key == "method.overlap" else approved.compression == Config().compression
    if (key, value) in recipe.for_few_long_jobs.items():
        return True
    # Some of the method's defaults depend on compression. Each may only go to one of the method's own values.
    depends = key in (*recipe.when_compressed, *recipe.for_transformers, *recipe.for_compressed_transformers)
    is_own = any((key, value) in defaults.items() for defaults in (flatten(Config()), *recipe.all_defaults))
    return key == _LIMITS_EXTRA_JOBS or (depends and is_own)
