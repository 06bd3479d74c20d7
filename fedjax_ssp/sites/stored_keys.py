"""The hashes under which a site stores its decisions and its noised counts.

They must come out the same in every release, or an upgrade would void approvals and spend privacy again. So the text
that is hashed is spelt out here, and follows no name in the code.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping

from fedjax_ssp.config import Config
from fedjax_ssp.config.hashed import approved_values, privacy_account_json
from fedjax_ssp.config.protocol import Offer
from fedjax_ssp.data.tables.consent import Consent


def study_hash(config: Config, *more: str | None) -> str:
    """Return the hash of the keys that an approval covers, and of `more`."""
    return _sha256(json.dumps([approved_values(config), more], sort_keys=True))[:40]


def protocol_hash(offer: Offer, configs: Mapping[str, Config], *more: str) -> str:
    """Return the hash of a protocol's heading, of each analysis with its accepted config, and of `more`."""
    heading = offer.heading
    about = [heading.title, heading.purpose, heading.investigator, heading.expires.isoformat()]
    analyses = [study_hash(configs[each.name], each.name, each.kind, each.of, each.model) for each in offer.analyses]
    return _sha256(json.dumps([about, analyses, more]))[:40]


def count_hash(config: Config, consent: Consent, file_digests: Iterable[str]) -> str:
    """Return the hash of everything that decides how many people a site counts in its table."""
    return _sha256("".join([_sha256(privacy_account_json(config)), consent_text(consent), *file_digests]))


def consent_text(consent: Consent) -> str:
    """Return a site's rules for its columns as they are hashed. A new rule is appended, and only when it is set."""
    translation = consent.translation
    return (
        f"Consent(columns={list(consent.columns)!r}, group_column={consent.group_column!r}, "
        f"classes={list(consent.classes)!r}, ignored={list(consent.ignored)!r}, "
        f"names_columns={consent.names_columns!r}, forbidden={list(consent.forbidden)!r}, only={list(consent.only)!r}, "
        f"translation=Translation(names={translation.names!r}, codes={translation.codes!r}, "
        f"units={translation.units!r}))"
    )


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
