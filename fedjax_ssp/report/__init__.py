"""Figures and pages, drawn from the files of finished runs."""
