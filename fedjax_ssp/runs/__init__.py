"""Whole runs: setting one up, driving it, and the folder that it leaves."""
