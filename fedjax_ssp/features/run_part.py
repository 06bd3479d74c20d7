"""Kept until its users import from `run.part`."""

from fedjax_ssp.run.part import RunPart

__all__ = ["RunPart"]
