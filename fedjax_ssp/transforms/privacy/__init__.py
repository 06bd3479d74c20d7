"""Differential privacy, and the arithmetic of secure sums. docs/privacy.md states what each guarantees."""
