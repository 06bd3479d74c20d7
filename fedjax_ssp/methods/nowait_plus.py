"""The setting that we recommend: `nowait_ssp` with other defaults. docs/study.md tells how they were chosen."""

DEFAULTS = {"method.server_momentum": 0.8, "method.clip": 2.0, "method.average": "auto", "method.offer_every": 10}
