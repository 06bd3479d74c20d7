"""Questions that take more than one run, or none: compare, tune, plan, measure and replay."""
