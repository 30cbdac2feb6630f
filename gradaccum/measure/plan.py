"""`gradaccum.plan`: which k fits a model, from its shapes alone."""

import bisect
from collections.abc import Callable, Iterator
import dataclasses
import math
import sys
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax
import tqdm

from gradaccum import gradient
from gradaccum import multisteps
from gradaccum.measure import footprint
from gradaccum.measure import memory
from gradaccum.measure import sizing
from gradaccum.measure import tables
from gradaccum.measure.memory import Tree
from gradaccum.measure.report import display
from gradaccum.measure.tables import mib

Row = dict[str, Any]
_OURS = 'gradaccum.MultiSteps'
_WRAPPERS: Row = {_OURS: multisteps.MultiSteps, 'multisteps': optax.MultiSteps}
_LEFT_OUT = (
    "That counts the step's arrays only. Leave room for the runtime, the "
    'compiler, other data, arrays that loss_fn closes over, and fragmentation.')


@dataclasses.dataclass(repr=False)
class Plan:
  """What an update would need, by XLA's estimate. It prints as a table.

  Attributes:
    k: the smallest at which a donated `value_and_grad` step fits the limit.
    rows: for each step that was sized, its `method`, `k`, `examples` per
      forward pass, `peak` and `peak_not_donated`, and the parts of `peak`.
    notes: what follows from them, as lines of text.
  """

  k: int | None
  rows: list[Row]
  notes: list[str]

  def plot(self) -> Any:
    """Returns a Matplotlib figure of where the bytes go."""
    from gradaccum.measure import plots  # Matplotlib is slow to import.

    return plots.breakdown(
        {f'{_name(row)}, k = {row["k"]}': row for row in self.rows})

  def __repr__(self) -> str:
    table = tables.grid([
        ['method', 'k', 'examples at once', "XLA's peak", 'not donated'],
        *([_name(row), row['k'], f'{row["examples"]:,}', mib(row['peak']),
           mib(row['peak_not_donated'])] for row in self.rows)])
    notes = [x if '\n' in x else tables.prose(x) for x in self.notes]
    return '\n'.join([table, *notes] if self.rows else notes)

  def _ipython_display_(self) -> None:
    display(self, self.plot() if self.rows else None)


def plan(
    loss_fn: Callable, model: Any, tx: Any, superbatch: Tree, *args: Any,
    memory_limit_mb: float = 0, wrt: Any = nnx.Param,
) -> Plan:
  """Sizes a jitted update at several k. It compiles, but runs no step.

  Args:
    loss_fn: as for `value_and_grad`.
    model: an NNX module or any pytree; real, or from `nnx.eval_shape`.
    tx: an Optax optimizer; or a `MultiSteps`, `nnx.Optimizer` or `TrainState`,
      whose inner optimizer is used.
    superbatch: arrays or `jax.ShapeDtypeStruct`s, with examples on axis 0.
    *args: what `loss_fn` takes after the batch.
    memory_limit_mb: the MiB that one device has for the step; 0 for no limit.
    wrt: which variables are trained. An `nnx.Optimizer` brings its own.
  """
  if not 0 <= memory_limit_mb < math.inf:
    raise ValueError(f'memory_limit_mb={memory_limit_mb} must be 0 or more.')
  if hasattr(model, 'apply_gradients'):
    raise TypeError('`model` is a TrainState. Pass its `params` as the model, '
                    'and the state itself as `tx`.')
  if isinstance(tx, nnx.Optimizer) and wrt is nnx.Param:
    wrt = tx.wrt

  # A notebook shows stderr as if it were an error.
  in_notebook = type(sys.stdout).__module__.startswith('ipykernel')
  with tqdm.tqdm(file=sys.stdout if in_notebook else sys.stderr, leave=False,
                 bar_format='Compiled {n} steps in {elapsed}') as progress:
    steps = _Steps(loss_fn, model, _inner(tx), superbatch, args, wrt, progress)
    if memory_limit_mb:
      return _with_limit(steps, memory_limit_mb * memory.MIB)
    return _without_limit(steps)


def _inner(tx: Any) -> optax.GradientTransformationExtraArgs:
  """Returns the optimizer itself, without whatever holds or wraps it."""
  for name in 'tx', 'inner_opt':
    tx = getattr(tx, name, tx)
  if not (hasattr(tx, 'init') and hasattr(tx, 'update')):
    raise TypeError('tx must be an Optax optimizer, such as optax.adam(1e-3), '
                    f'not a {type(tx).__name__}.')
  return optax.with_extra_args_support(tx)


class _Steps:
  """The steps that a reader would write, and the shapes to compile them for."""

  def __init__(self, loss_fn: Callable, model: Any, tx: Any, superbatch: Tree,
               args: tuple, wrt: Any, progress: tqdm.tqdm) -> None:
    flat = gradient.Flat(model, (), wrt)
    self.weights = flat.like_model(flat.arrays[:flat.trained])
    self.model = model if flat.is_nnx else self.weights
    self._loss_fn, self._tx, self._wrt = loss_fn, tx, wrt
    self._is_nnx, self._superbatch, self._args = flat.is_nnx, superbatch, args
    self._progress = progress
    self._peaks: dict[tuple, int | None] = {}

    self.arg_arrays = {i: x for i, x in enumerate(jax.tree.leaves(args))
                       if hasattr(x, 'dtype')}
    self.state = self.optimizer(tx)
    if any('acc_grads' in jax.tree_util.keystr(path)
           for path, _ in jax.tree.leaves_with_path(self.state)):
      raise ValueError('tx has a MultiSteps inside it, and `plan` adds its '
                       'own. Pass the optimizer without it.')

    shapes = [np.shape(x) for x in jax.tree.leaves(superbatch)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
      raise ValueError(
          f"The superbatch's arrays have the shapes {shapes}, but each needs "
          'the examples on its first axis. Pass others as extra arguments.')
    self.examples, = sizes
    # Each device needs a whole number of examples in every micro-batch.
    on_device = memory.shard_shape(jax.tree.leaves(superbatch)[0])[0]
    self.ks = sizing.divisors(on_device)
    self._shards = self.examples // on_device

  def optimizer(self, tx: Any) -> Tree:
    """Returns an `nnx.Optimizer` or, for a plain pytree, Optax's state."""
    if self._is_nnx:
      shapes = sizing.abstract_optimizer(self.model, tx, self._wrt)
    else:
      shapes = jax.eval_shape(tx.init, self.weights)
    return sizing.sharded_like(shapes, self.weights)

  def padded(self, k: int) -> int:
    """Returns the fewest examples that hold the superbatch and split by k."""
    return self.examples + -self.examples % (k * self._shards)

  def parts(self, method: str, k: int) -> dict[str, int]:
    """Returns the bytes that stay while the step runs."""
    weights, state = memory.nbytes(self.weights), memory.nbytes(self.state)
    accumulator = sizing.accumulator_bytes(self.weights) if k > 1 else 0
    if method in _WRAPPERS:
      wrapped = self.optimizer(_WRAPPERS[method](self._tx, k))
      accumulator = memory.nbytes(wrapped) - state
    return {
        'params': weights,
        'model_state': memory.nbytes((self.model, self.arg_arrays)) - weights,
        'optimizer_state': state, 'accumulator': accumulator,
        'batch': memory.nbytes(self._batch(method, k))}

  def peak(self, method: str, k: int, donate: bool = True) -> int | None:
    key = method if k > 1 else 'none', k, donate
    if key not in self._peaks:
      self._peaks[key] = memory.peak_of(*self.build(*key))
      self._progress.update()
    return self._peaks[key]

  def rows(self, ks: list[int]) -> list[Row]:
    """Sizes the whole batch, the scan at each k, and both `MultiSteps`."""
    ks, rows = [k for k in ks if k > 1], []
    for method, k in [('none', 1), *(('scan', k) for k in ks),
                      *((name, k) for name in _WRAPPERS for k in ks[:1])]:
      peak, parts = self.peak(method, k), self.parts(method, k)
      if peak:  # XLA keeps no accumulator for a weight that is never used.
        parts['accumulator'] -= max(0, sum(parts.values()) - peak)
      rows.append({
          'method': method, 'k': k, 'examples': self.examples // k,
          **vars(sizing.with_peak(parts, peak, peak)),
          'peak_not_donated': self.peak(method, k, donate=False)})
    return rows

  def build(self, method: str, k: int, donate: bool = True) -> tuple:
    """Returns the jitted step, followed by its arguments."""
    tx = _WRAPPERS[method](self._tx, k) if method in _WRAPPERS else self._tx
    leaves, structure = jax.tree.flatten(self._args)
    accumulate = gradient.value_and_grad(
        self._loss_fn, k if method == 'scan' else 1, wrt=self._wrt)

    def step(model: Any, optimizer: Any, batch: Tree, arrays: dict) -> Tree:
      args = jax.tree.unflatten(
          structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
      (loss, aux), grads = accumulate(model, batch, *args)
      try:
        if self._is_nnx:
          optimizer.update(model, grads, value=loss)
          return loss, aux
        change, opt_state = tx.update(grads, optimizer, model, value=loss)
      except TypeError as error:
        error.add_note('`plan` gives the optimizer `value=` and nothing else. '
                       'If it needs more, size your own step with `footprint`.')
        raise
      return optax.apply_updates(model, change), opt_state, loss, aux

    return (nnx.jit(step, donate_argnums=(0, 1) if donate else ()), self.model,
            self.optimizer(tx), self._batch(method, k), self.arg_arrays)

  def _batch(self, method: str, k: int) -> Tree:
    examples = self.padded(k) // (k if method in _WRAPPERS else 1)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (examples, *x.shape[1:]), jax.dtypes.canonicalize_dtype(
                x.dtype, allow_extended_dtype=True),
            sharding=getattr(x, 'sharding', None)),
        self._superbatch)


# What follows from the figures.


def _without_limit(steps: _Steps) -> Plan:
  ks = steps.ks
  rows = steps.rows(sorted({ks[len(ks) // 2], ks[-1]}))
  whole, best = rows[0], _lowest(rows)
  notes = [f'The lowest peak is {_itemised(best)}.']
  if whole['peak'] and best['peak'] > 0.9 * whole['peak']:
    notes += ['Accumulation saves less than 10% here.',
              *_remedies(steps, best['peak'])]
  if len(ks) == 2 and ks[1] > 2:
    notes.append(f'No smaller k splits {steps.examples:,} examples evenly. Pad '
                 'the superbatch, and mask the padding, to allow one.')
  return Plan(None, rows, notes)


def _with_limit(steps: _Steps, limit: float) -> Plan:
  room, ks = f'{limit / memory.MIB:.10g} MiB', steps.ks
  parts = steps.parts('scan', 2)
  state = steps.model, steps.state, steps.arg_arrays
  if (held := memory.nbytes(state)) > limit:
    largest = footprint.group(
        (memory.shard_shape(x), x.dtype, memory.nbytes(x))
        for x in memory.arrays(state) if hasattr(x, 'dtype'))
    return Plan(None, [], [
        f'No k fits {room}. The model and the optimizer alone take '
        f'{mib(held)}.', footprint.table(largest, held),
        *_remedies(steps, held)])

  def fits(method: str, k: int, donate: bool = True) -> bool:
    return (steps.peak(method, k, donate) or math.inf) <= limit

  def first(method: str, ks: list[int]) -> int | None:
    if not (ks and fits(method, ks[-1])):
      return None
    return ks[bisect.bisect_left(ks, True, key=lambda k: fits(method, k))]

  k = sizing.smallest_fit(
      ks, lambda k: steps.peak('scan', k) or math.inf, limit,
      held + parts['batch'], parts['accumulator'])
  if k == 1:
    notes = [f"The whole batch fits in {room}: don't accumulate."]
  elif k:
    notes = [f'k = {k} is the smallest that fits in {room}.']
  elif streamed := first(_OURS, ks[1:]):
    return Plan(None, steps.rows([streamed]), [
        f'No k fits {room} with the scan, which holds the whole superbatch. '
        f'{_OURS} takes one micro-batch at a time, and fits at k = {streamed} '
        'if the step donates.', _LEFT_OUT])
  else:
    rows = steps.rows(ks[-1:])
    best = _lowest(rows)
    report = footprint.footprint(*steps.build(best['method'], best['k']))
    return Plan(None, rows, [
        f'No k fits {room}. The lowest peak is {_itemised(best)}.',
        footprint.table(report.largest, best['peak']),
        *_remedies(steps, best['peak'])])

  notes[0] += f' {_LEFT_OUT}'
  rows = steps.rows([k])
  if not fits('scan', k, donate=False):
    notes.append('It fits only if the step donates the model and the '
                 'optimizer: nnx.jit(step, donate_argnums=(0, 1)).')
  notes += [f'{_name(row)} does not fit at k = {k}.'
            for row in rows[2:] if not fits(row['method'], k)]

  too_small = max((x for x in ks if x < k), default=k)
  powers = [2**i for i in range(k.bit_length()) if too_small < 2**i <= k / 2]
  if smaller := first('scan', powers):
    notes.append(
        f'Padding allows a smaller k. With {steps.padded(smaller):,} examples '
        f'and a mask, k = {smaller} takes {mib(steps.peak("scan", smaller))}.')
  return Plan(k, rows, notes)


def _name(row: Row) -> str:
  return 'optax.MultiSteps' if row['method'] == 'multisteps' else row['method']


def _lowest(rows: list[Row]) -> Row:
  if not (sized := [row for row in rows if row['peak']]):
    raise RuntimeError(
        'XLA sized none of the steps. Any errors of its own are in the log.')
  return min(sized, key=lambda row: row['peak'])


def _itemised(row: Row) -> str:
  method = _name(row) if row['k'] > 1 else 'the whole batch'
  size = memory.Parts(*(row[x.name] for x in dataclasses.fields(memory.Parts)))
  return (f'{mib(size.peak)}, for {method} at k = {row["k"]}: '
          f'{tables.parts(size)}')


def _remedies(steps: _Steps, peak: int) -> Iterator[str]:
  """Yields those that save a tenth of the peak or more, going by shapes."""
  now = memory.nbytes(steps.state)
  factored = memory.nbytes(steps.optimizer(optax.adafactor(1e-3)))
  if now - factored >= peak / 10:
    yield (f"The optimizer's state takes {mib(now)}. Adafactor's would take "
           f'{mib(factored)}, but it trains differently.')

  arrays = memory.arrays((steps.model, steps.state))
  now = memory.nbytes(arrays)
  saved = memory.nbytes([
      x for x in arrays if any(n % 2 == 0 for n in memory.shard_shape(x))]) // 2
  if saved >= peak / 10:
    yield (f'The model and the optimizer take {mib(now)} on a device. Sharded '
           f'over twice as many devices, they would take {mib(now - saved)}.')
