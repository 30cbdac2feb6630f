"""The values that the example's files pass to one another."""

from collections.abc import Callable, Sequence
import os
from typing import Any, NamedTuple, NotRequired, TypedDict

from flax import nnx
import jax
import numpy as np
import optax

# Arrays of any kind, nested in any dicts, lists and tuples.
PyTree = Any
# One of CLU's metrics, or a dict of those and of sums over the examples.
Metrics = PyTree
# Arrays whose first axis runs over the examples; or, once the batch has been
# cut, over the micro-batches.
Batch = dict[str, jax.Array | np.ndarray]
# Means over the examples, such as the `loss` and the `accuracy`.
Scores = dict[str, float | np.ndarray]
# What a checkpoint holds, such as `params.dense2.bias`.
NamedArrays = dict[str, np.ndarray]
ImagesAndLabels = tuple[np.ndarray, np.ndarray]
Folder = str | os.PathLike[str]


class DataInfo(NamedTuple):
  image_shape: tuple[int, ...]
  num_classes: int
  checksum: int  # A run resumes only on the data that it began with.


class Observation(NamedTuple):
  """A micro-step's gradients. The first three are from `watched.sample`."""

  weights: jax.Array
  grads: jax.Array
  accumulator: jax.Array
  grad_norm: jax.Array
  accumulator_norm: jax.Array


class Record(TypedDict):
  """What a micro-step reports. An update stacks k of these into one."""

  loss: jax.Array  # Summed over the examples.
  count: jax.Array
  metrics: Metrics
  observed: NotRequired[Observation]

  # Only under MultiSteps:
  divisor: NotRequired[jax.Array]  # What the gradient was divided by.
  mini_step: NotRequired[jax.Array]  # Its count of this update's micro-steps.
  gradient_step: NotRequired[jax.Array]  # Its count of the updates.


class Strategy(NamedTuple):
  """One setting of the switch."""

  update: Callable[[nnx.Module, nnx.Optimizer, Batch], Record]
  tx: optax.GradientTransformation | optax.MultiSteps
  compiled: Sequence[Callable[..., object]]  # The jitted parts of `update`.


# The signatures of `loss_fn`, `score` and `switch`, in train.py.
LossFn = Callable[[nnx.Module, Batch], tuple[jax.Array, jax.Array, Metrics]]
ScoreFn = Callable[[nnx.Module, Batch], tuple[jax.Array, Record]]
Switch = Callable[[str, optax.GradientTransformation, int], Strategy]


class MemoryReading(TypedDict):
  """The bytes alive on one device, around a forward and a backward pass."""

  bytes_before: int
  bytes_after_forward: int
  bytes_after_backward: int


class Comparison(NamedTuple):
  """The whole superbatch in one pass, to compare an update with."""

  difference: float | None  # norm(accumulated - whole) / norm(whole)
  memory: MemoryReading
  loss: float
  grad_norm: float
  grads: jax.Array  # From `watched.sample`.


class Replay(NamedTuple):
  """What was measured of an update. Either part may have been skipped."""

  readings: list[MemoryReading]  # One for each micro-batch.
  comparison: Comparison | None


class Sizes(TypedDict):
  """The compiler's estimate for an update, in bytes on one device."""

  params: int
  model_state: int
  optimizer_state: int
  accumulator: int
  batch: int

  # These are None where the compiler gives no estimate.
  temporaries: int | None
  peak: int | None  # The sum of all the above.
  micro_step_peak: int | None  # Without the last call that `loop` makes.
