"""The executors, which run the device's and the server's programs in a simulation.

An executor may defer, batch and place the work in any way that gives the same result. `executor.py` is the interface.

- `serial.py` is the reference, with one call for each job. Read it first.
- `mesh.py` is the default on CPUs.
- `lanes.py` extends it for GPUs and TPUs.
- `offload.py` extends the reference for models that are too large for those two.

`choice.py` makes the executor that a config asks for.
"""
