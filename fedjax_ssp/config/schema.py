"""Kept until its last user imports from `config.values`."""

from fedjax_ssp.config.values import Texts

__all__ = ["Texts"]
