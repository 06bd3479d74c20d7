"""The mathematics of federated training, in pure JAX, with no config and no clock.

Start with `method.py` (what a method is), `job_program.py` (what a device computes) and `server.py` (what the server
does with an update). A *device* is a client. A *job* is one download, some local steps and one upload.

The field names of the records that `shapes.Stores` holds are keys in checkpoints, so they must not be renamed.
"""
