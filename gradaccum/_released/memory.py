"""`memory.estimate` and `memory.Metered`, for the released strategies."""

from collections.abc import Callable
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

from gradaccum import gradient
from gradaccum._released import _abstract
from gradaccum._released import accumulation
from gradaccum._released.accumulation import Tree
from gradaccum.measure import _sizing
from gradaccum.measure.memory import bytes_in_use
from gradaccum.measure.memory import Footprint
from gradaccum.measure.memory import nbytes
from gradaccum.measure.memory import peak_of


def estimate(
    model: Any, loss_fn: Callable, tx: optax.GradientTransformation,
    superbatch: Tree, k: int | None = None, strategy: str = 'scan', *,
    wrt: Any = nnx.Param,
) -> Footprint:
  """Returns the memory that one update needs. Compiles, but runs no model.

  Args:
    model: as for `value_and_grad`; real, or from `nnx.eval_shape`. Sharded
      weights give the bytes on one device.
    loss_fn: as for `value_and_grad`.
    tx: the optimizer.
    superbatch: arrays or `jax.ShapeDtypeStruct`s. NumPy arrays count as on the
      host, whence `loop` and `multisteps` fetch one micro-batch at a time;
      anything else counts as on the device.
    k: the number of micro-batches. Without it, the superbatch is a list of
      micro-batches of any shapes, which are read in a `loop`.
    strategy: 'scan', 'multisteps', 'loop' or 'none'.
    wrt: which variables are trained.
  """
  if strategy not in accumulation.STRATEGIES:
    raise ValueError(
        f'strategy={strategy!r} is not one of {list(accumulation.STRATEGIES)}.')
  if k is None:
    if strategy not in ('scan', 'loop'):
      raise ValueError(f'strategy={strategy!r} needs k.')
    strategy, superbatch = 'loop', list(gradient.stream(superbatch))
  loss_fn, tx, state = _abstract.as_state(loss_fn, tx, model, wrt)
  update = Metered(accumulation.STRATEGIES[strategy], loss_fn, tx, k)
  return update.footprint(state, superbatch)


class Metered:
  """`strategy(loss_fn, tx, k, observe)`, able to say what memory it needs.

  Attributes:
    name: the strategy's name, as a label.
    samples: `bytes_in_use()` after each compiled call of the latest update that
      ran a micro-step. Only taken with `observe`, as it waits for the device.
  """

  def __init__(
      self, strategy: accumulation.Strategy, loss_fn: accumulation.LossFn,
      tx: optax.GradientTransformation, k: Any,
      observe: accumulation.Observe = None,
  ) -> None:
    self.name = getattr(strategy, '__name__', 'strategy')
    self.loss_fn, self.tx, self.k = loss_fn, tx, k
    self.samples: list[int] = []
    self._strategy, self._observe = strategy, observe
    self._dry_run: dict[tuple, tuple[Tree, Tree]] | None = None
    self._update = strategy(loss_fn, tx, k, observe, self._jit)

  def __call__(
      self, state: accumulation.State, superbatch: Tree
  ) -> accumulation.Result:
    self.samples = []
    return self._update(state, superbatch)

  def footprint(self, state: accumulation.State, superbatch: Tree) -> Footprint:
    """Compiles the update, as a first call would, and adds up its needs."""
    calls = self._calls(state, superbatch)
    batch = max(nbytes(args[1]) for _, args in calls if _reads_batch(args))
    waiting = 0
    if len(calls) > 1:  # Each call is handed a slice; where is the rest?
      waiting = nbytes([
          x for x in jax.tree.leaves(superbatch)
          if not isinstance(x, np.ndarray)])
    # XLA drops a loop of one turn, and its accumulator with it.
    accumulates = len(calls) > 1 or self._micro_steps(state, superbatch) > 1
    parts = {
        'params': nbytes(state.params),
        'model_state': nbytes(state.model_state),
        'optimizer_state': nbytes(state.opt_state),
        'accumulator': accumulates * _sizing.accumulator_bytes(state.params),
        'batch': batch + waiting}

    # Each program takes all that is resident as arguments, so its own peak is
    # the whole truth while it runs.
    peak = micro_step_peak = 0
    for program, args in calls:
      if (size := peak_of(program, *args)) is None:
        return _sizing.with_peak(parts, None, None)
      peak = max(peak, size + waiting)
      if _reads_batch(args):
        micro_step_peak = max(micro_step_peak, size + waiting)
    return _sizing.with_peak(parts, peak, micro_step_peak)

  def _calls(
      self, state: accumulation.State, superbatch: Tree
  ) -> list[tuple[Any, Tree]]:
    """Returns each distinct compiled call of an update, and its arguments."""
    calls: dict[tuple, tuple[Tree, Tree]] = {}
    self._dry_run = calls
    try:
      jax.eval_shape(lambda *args: self._update(*args), state, superbatch)
    finally:
      self._dry_run = None
    parts = state.params, state.model_state, state.opt_state
    batch = superbatch[0] if self.k is None else superbatch
    return [
        (program, (
            _abstract.sharded_like(args[0], *parts),
            _abstract.sharded_like(
                args[1], batch if _reads_batch(args) else state.params)))
        for (program, *_), (args, _) in calls.items()]

  def _micro_steps(self, state: accumulation.State, superbatch: Tree) -> int:
    """Counts them by watching, as a strategy is free to ignore k."""
    if self.k == 1:
      return 1
    build = self._strategy(
        self.loss_fn, optax.identity(), self.k, lambda *_: 0, lambda f: f)
    state = state._replace(opt_state=optax.EmptyState())
    return len(jax.eval_shape(build, state, superbatch)[2])

  def _jit(self, function: Callable) -> Callable:
    program = accumulation.donating_jit(function)

    def call(*args: Tree) -> Tree:
      if self._dry_run is not None:
        key = program, *map(jax.typeof, jax.tree.leaves(args))
        if key not in self._dry_run:
          shapes = jax.tree.map(_abstract.shape, args)
          self._dry_run[key] = shapes, program(*args)
        return self._dry_run[key][1]
      result = program(*args)
      if self._observe and _reads_batch(args) and not isinstance(
          result[-1], accumulation.Sums):  # Not the call that makes the zeros.
        # On the host, k rows don't slow the count of live arrays k times.
        result = *jax.block_until_ready(result[:-1]), jax.device_get(result[-1])
        self.samples.append(bytes_in_use())
      return result

    return call


def _reads_batch(args: Tree) -> bool:
  """A strategy's calls take the state, then examples or the finished sums."""
  return not isinstance(args[1], accumulation.Sums)
