"""The machinery under `gradient.py`, in the order in which to read it.

* `flat`: any model and its extra arguments, as one list of arrays.
* `micro_step`: takes one micro-batch's gradient, and adds it to the sums.
* `program`: traces a micro-step, to learn what a loop over it must carry.
* `keys`: gives each micro-step its own random keys.
* `cache`: compiles each program once, for calls outside `jit`.
* `devices`: what a mesh, `shard_map` or `pmap` needs.
* `guards`: refuses what would give a wrong gradient.
* `jaxprs`: questions about a traced function.
"""
