"""The default method: `nowait_ssp` with other defaults. docs/explanation/method.md gives the reason for each."""

DEFAULTS = {
    "method.offer_every": "auto",
    "method.server_momentum": 0.5,
    "method.orthogonalise": 1.5,
    "method.whiten": 4.0,
    "method.clip": 2.0,
    "method.allowance": 3.0,
    "method.average": "auto",
    "eval.keep": "auto",
}
WHEN_DEVICES_COME_AND_GO = {
    "method.balance": True,
    "method.orthogonalise": 0.0,
    "method.whiten": 1.0,
    "method.average": 21_600.0,
}
UNDER_A_BUDGET = {"method.offer_every": 0, "method.max_extra_steps": 0}
# Under AdamW, a transformer loses more by stale updates and by whitening than it gains.
FOR_TRANSFORMERS = {
    "method.threshold": 1,
    "method.offer_every": 0,
    "method.quorum": 1.0,
    "method.whiten": 1.0,
    "method.average": 0.0,
}
