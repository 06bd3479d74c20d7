"""From a config to all that a run needs, checked before anything is trained or written.

Start at `experiment.py`, which calls the rest:

- `defaults.py` and `methods.py` settle the method and the keys that depend on it.
- `federation.py` joins the data and the fleet.
- `task.py` builds what the programs compute, from `objective.py`, `optimizer.py` and `transforms.py`.
- `workload.py` says how long everything takes on the virtual clock.

`conflicts.py` and `limits.py` refuse a config that cannot work. The `idle_*` files find the keys with no effect, and
`refusals.py` refuses them.
"""
