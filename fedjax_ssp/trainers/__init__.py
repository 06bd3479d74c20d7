"""The user's own training code, in place of a Flax model and its local steps.

- `protocol.py`: `Trainer`, which the user implements.
- `weights.py`: which of a trainer's arrays are stepped, averaged, frozen or tied.
- `description.py`: all that a run needs to know of a trainer beforehand, and how its scores are pooled.
- `driver.py`: the only code that calls a trainer, on the thread of `thread.py`.
- `jobs.py`: runs `core/job_program.py` with the trainer's steps and losses.
"""
