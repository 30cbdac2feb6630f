"""The steps that `plan` sizes, and the parts of their memory."""

import bisect
from collections.abc import Callable
from typing import Literal, NamedTuple, TypedDict

from flax import nnx
import jax
import numpy as np
import optax

from gradaccum import gradient
from gradaccum.core.flat import Flat, LossFn
from gradaccum.measure import footprint, memory
from gradaccum.measure.memory import Tree
from gradaccum.multisteps import MultiSteps

Method = Literal['none', 'scan', 'gradaccum.MultiSteps', 'multisteps']
WHOLE: Method = 'none'
SCAN: Method = 'scan'
OURS: Method = 'gradaccum.MultiSteps'
OPTAXS: Method = 'multisteps'

NAMES = {
  WHOLE: 'the whole batch',
  SCAN: 'value_and_grad',
  OURS: 'gradaccum.MultiSteps',
  OPTAXS: 'optax.MultiSteps',
}
_WRAPPERS = {OURS: MultiSteps, OPTAXS: optax.MultiSteps}


class Row(TypedDict):
  """One step's sizes in bytes. The six parts add up to `peak`."""

  method: Method
  k: int
  examples: int  # In one forward pass.
  params: int
  model_state: int
  optimizer_state: int
  accumulator: int
  batch: int
  temporaries: int | None
  peak: int | None  # None if XLA could not size the step.
  peak_not_donated: int | None


class _Parts(NamedTuple):
  """The parts of a `Row` that follow from shapes, without compiling."""

  params: int
  model_state: int
  optimizer_state: int
  accumulator: int
  batch: int


def describe(method: Method, k: int) -> str:
  return NAMES[WHOLE] if k == 1 else f'{NAMES[method]} at k = {k}'


class Steps:
  """The steps that a reader would write, and the shapes to compile them for.

  Attributes:
    examples: how many the superbatch has.
    ks: every k that splits them evenly, from 1 up.
    resident: the model, the optimizer's state and the arrays among `args`.
    device: what the figures are for, such as 'one T4'.
  """

  def __init__(
    self,
    loss_fn: LossFn,
    model: Tree,
    tx: optax.GradientTransformationExtraArgs,
    superbatch: Tree,
    args: tuple[Tree, ...],
    wrt: nnx.filterlib.Filter,
    gpu: str | None,
    announce: Callable[[str], None],
  ) -> None:
    """Takes `plan`'s arguments, and a function to call before each compile."""
    self.loss_fn = loss_fn
    self.args = args
    self.wrt = wrt
    self._tx = tx
    self._superbatch = superbatch
    self._gpu = gpu
    self._announce = announce
    self._peaks: dict[tuple[Method, int, bool], int | None] = {}

    flat = Flat(model, (), wrt)
    self.is_nnx = flat.is_nnx
    self._weights = flat.like_model(flat.arrays[: flat.trained])
    self._model = model if flat.is_nnx else self._weights
    self._optimizer = self._create_optimizer(tx)
    _refuse_multisteps(self._optimizer)

    # These are arguments of the step. The other leaves of `args` are constants.
    self._arg_arrays = {
      position: leaf
      for position, leaf in enumerate(jax.tree.leaves(args))
      if hasattr(leaf, 'dtype')
    }
    self.resident = self._model, self._optimizer, self._arg_arrays

    self.examples = _count_examples(superbatch)
    # Each device needs a whole number of examples in every micro-batch.
    per_device = memory.shard_shape(jax.tree.leaves(superbatch)[0])[0]
    self.ks = [k for k in range(1, per_device + 1) if per_device % k == 0]

    arrays = jax.tree.leaves((self._weights, superbatch))
    shardings = [getattr(array, 'sharding', None) for array in arrays]
    self.device = memory.device_name(shardings, gpu)

  def fits(self, method: Method, k: int, limit: float) -> bool:
    """Compiles the step, unless its shapes alone exceed the limit."""
    if sum(self._parts(method, k)) > limit:
      return False
    peak = self._peak(method, k)
    return peak is not None and peak <= limit

  def smallest_k(self, method: Method, limit: float) -> int | None:
    """Searches by halves from k = 2, where the peak falls as k rises."""

    def fits_at(k: int) -> bool:
      return self.fits(method, k, limit)

    ks = self.ks[1:]
    index = bisect.bisect_left(ks, True, key=fits_at)  # Finds the first True.
    return ks[index] if index < len(ks) else None

  def rows(self, ks: list[int]) -> list[Row]:
    """Sizes the whole batch, the scan at each k, and both `MultiSteps`."""
    ks = [k for k in ks if k > 1]
    rows = [self.row(WHOLE, 1)]
    rows += [self.row(SCAN, k) for k in ks]
    if ks:
      rows += [self.row(method, ks[0]) for method in _WRAPPERS]

    for row in rows:
      row['peak_not_donated'] = self._peak(
        row['method'], row['k'], donate=False
      )
    return rows

  def row(self, method: Method, k: int) -> Row:
    """Sizes one step, with donation only."""
    parts = self._parts(method, k)
    peak = self._peak(method, k)
    accumulator = parts.accumulator
    temporaries = None if peak is None else peak - sum(parts)
    if temporaries is not None and temporaries < 0:
      # XLA keeps no accumulator for a weight that is never used.
      accumulator += temporaries
      temporaries = 0

    return Row(
      method=method,
      k=k,
      examples=self.examples // k,
      params=parts.params,
      model_state=parts.model_state,
      optimizer_state=parts.optimizer_state,
      accumulator=accumulator,
      batch=parts.batch,
      temporaries=temporaries,
      peak=peak,
      peak_not_donated=None,
    )

  def footprint(self, method: Method, k: int) -> footprint.Footprint:
    """Compiles a donated step again, to learn which arrays fill it."""
    self._announce(f'{describe(method, k)}, to list its arrays')
    step = self._step(method, k, donate=True)
    return footprint.footprint(step, *self._inputs(method, k), gpu=self._gpu)

  def optimizer_needs_loss(self) -> bool:
    """Whether `update` fails without `value=`, as `reduce_on_plateau` does."""
    update = nnx.jit(lambda *inputs: self._update(self._tx, *inputs))
    inputs = self._model, self._optimizer, self._weights
    try:
      memory.lower(update, inputs, {}, self._gpu)
    except TypeError:
      return True
    return False

  def _peak(self, method: Method, k: int, donate: bool = True) -> int | None:
    key = method, k, donate
    if key not in self._peaks:
      self._announce(describe(method, k) + ('' if donate else ', not donated'))
      self._peaks[key] = memory.peak_of(
        self._step(method, k, donate), *self._inputs(method, k), gpu=self._gpu
      )
    return self._peaks[key]

  def _parts(self, method: Method, k: int) -> _Parts:
    model, optimizer, batch, arg_arrays = self._inputs(method, k)
    weight_bytes = memory.nbytes(self._weights)
    state_bytes = memory.nbytes(self._optimizer)
    if method == SCAN:
      accumulator = accumulator_bytes(self._weights)
    else:  # Whatever a wrapper adds to the optimizer's state.
      accumulator = memory.nbytes(optimizer) - state_bytes

    return _Parts(
      params=weight_bytes,
      model_state=memory.nbytes((model, arg_arrays)) - weight_bytes,
      optimizer_state=state_bytes,
      accumulator=accumulator,
      batch=memory.nbytes(batch),
    )

  def _step(self, method: Method, k: int, donate: bool) -> memory.Jitted:
    tx = self._wrapped_tx(method, k)
    leaves, structure = jax.tree.flatten(self.args)
    accumulate = gradient.value_and_grad(
      self.loss_fn, k if method == SCAN else 1, wrt=self.wrt
    )

    def step(
      model: Tree, optimizer: Tree, batch: Tree, arrays: dict[int, jax.Array]
    ) -> Tree:
      args = jax.tree.unflatten(
        structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
      )
      (loss, aux), grads = accumulate(model, batch, *args)
      try:
        updated = self._update(tx, model, optimizer, grads, value=loss)
      except TypeError as error:
        error.add_note(
          '`plan` gives the optimizer `value=` and nothing else. '
          'If it needs more, size your own step with `footprint`.'
        )
        raise
      return updated, loss, aux

    return nnx.jit(step, donate_argnums=(0, 1) if donate else ())

  def _update(
    self,
    tx: optax.GradientTransformationExtraArgs,
    model: Tree,
    optimizer: Tree,
    grads: Tree,
    **extra_args: jax.Array,
  ) -> Tree:
    """Updates NNX objects in place, or returns a pytree's weights and state."""
    if self.is_nnx:
      optimizer.update(model, grads, **extra_args)
      return None
    updates, opt_state = tx.update(grads, optimizer, model, **extra_args)
    return optax.apply_updates(model, updates), opt_state

  def _inputs(self, method: Method, k: int) -> tuple[Tree, Tree, Tree, Tree]:
    """Returns the step's arguments. A wrapper's step takes one micro-batch."""
    examples = self.examples // k if method in _WRAPPERS else self.examples
    batch = jax.tree.map(
      lambda array: jax.ShapeDtypeStruct(
        (examples, *array.shape[1:]),
        memory.dtype(array),
        sharding=getattr(array, 'sharding', None),
      ),
      self._superbatch,
    )
    optimizer = self._create_optimizer(self._wrapped_tx(method, k))
    return self._model, optimizer, batch, self._arg_arrays

  def _wrapped_tx(
    self, method: Method, k: int
  ) -> optax.GradientTransformationExtraArgs:
    return _WRAPPERS[method](self._tx, k) if method in _WRAPPERS else self._tx

  def _create_optimizer(self, tx: optax.GradientTransformation) -> Tree:
    """Returns the shapes of an `nnx.Optimizer`, or of a pytree's state."""
    if self.is_nnx:
      graphdef, state = nnx.split(self._model)

      def create(state: nnx.State) -> nnx.Optimizer:
        return nnx.Optimizer(nnx.merge(graphdef, state), tx, wrt=self.wrt)

      shapes = jax.eval_shape(create, state)
    else:
      shapes = jax.eval_shape(tx.init, self._weights)
    return _sharded_like(shapes, self._weights)


def _refuse_multisteps(optimizer: Tree) -> None:
  for path, _ in jax.tree.leaves_with_path(optimizer):
    if 'acc_grads' in jax.tree_util.keystr(path):
      raise ValueError(
        'tx has a MultiSteps inside it, and `plan` adds its '
        'own. Pass the optimizer without it.'
      )


def _count_examples(superbatch: Tree) -> int:
  shapes = [np.shape(array) for array in jax.tree.leaves(superbatch)]
  lengths = {shape[0] if shape else 0 for shape in shapes}
  if len(lengths) != 1 or 0 in lengths:
    raise ValueError(
      f"The superbatch's arrays have the shapes {shapes}, but each needs "
      'the examples on its first axis. Pass others as extra arguments.'
    )
  return lengths.pop()


def _sharded_like(tree: Tree, weights: Tree) -> Tree:
  """Returns shapes, each sharded like the weight whose path ends its own.

  So `mu.dense.kernel` follows `dense.kernel`. The others are replicated.
  """
  sharded_weights = {}
  replicated = None
  for path, weight in jax.tree.leaves_with_path(weights):
    if isinstance(getattr(weight, 'sharding', None), jax.NamedSharding):
      sharded_weights[jax.tree_util.keystr(path)] = weight
      replicated = jax.NamedSharding(weight.sharding.mesh, jax.P())

  def place(
    path: jax.tree_util.KeyPath, array: jax.ShapeDtypeStruct
  ) -> jax.ShapeDtypeStruct:
    sharding = replicated
    for start in range(len(path) + 1):  # The longest ending first.
      weight = sharded_weights.get(jax.tree_util.keystr(path[start:]))
      if weight is not None and weight.shape == array.shape:
        sharding = weight.sharding
        break
    return jax.ShapeDtypeStruct(
      array.shape,
      array.dtype,
      sharding=sharding,
      weak_type=getattr(array, 'weak_type', False),
    )

  return jax.tree.map_with_path(place, tree)


def accumulator_bytes(weights: Tree) -> int:
  """Sums take at least four bytes each, however narrow the weights are."""
  return sum(
    memory.nbytes(weight) * max(1, 4 // weight.dtype.itemsize)
    for weight in jax.tree.leaves(weights)
  )
