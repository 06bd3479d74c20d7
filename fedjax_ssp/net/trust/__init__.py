"""Mutual TLS between parties that do not trust each other: keys, invitations, a guarded server and its client."""

import importlib.util

from fedjax_ssp.errors import missing_extra

if not all(map(importlib.util.find_spec, ("aiohttp", "cryptography"))):
    raise missing_extra("this command", "sites")
