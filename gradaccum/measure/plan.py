"""`gradaccum.plan`: which k fits a model, from its shapes alone."""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

from gradaccum import gradient
from gradaccum.measure import memory
from gradaccum.measure import report as _report
from gradaccum.measure import sizing
from gradaccum.measure import tables
from gradaccum.measure.memory import Tree
from gradaccum.measure.tables import mib


@dataclasses.dataclass(repr=False)
class Plan:
  """What an update would need, by XLA's estimate. It prints as a table.

  Attributes:
    k: the smallest at which a donated `value_and_grad` step fits the limit.
    rows: for each step that was sized, its `method`, `k`, `examples` per
      forward pass, `peak` and `peak_not_donated`, and the parts of `peak`.
    notes: what follows from them, in words.
  """

  k: int | None
  rows: list[dict[str, Any]]
  notes: list[str]

  def plot(self) -> Any:
    """Returns a Matplotlib figure of where the bytes go."""
    from gradaccum.measure import plots  # Matplotlib is slow to import.

    return plots.breakdown(
        {f'{row["method"]}, k = {row["k"]}': row for row in self.rows})

  def __repr__(self) -> str:
    table = tables.grid([
        ['method', 'k', 'examples at once', "XLA's peak", 'not donated'],
        *([row['method'], row['k'], f'{row["examples"]:,}', mib(row['peak']),
           mib(row['peak_not_donated'])] for row in self.rows)])
    notes = [tables.prose(note) for note in self.notes]
    return '\n'.join([table, *notes] if self.rows else notes)

  def _ipython_display_(self) -> None:
    _report.display(self, self.plot() if self.rows else None)


def plan(
    loss_fn: Callable, model: Any, tx: optax.GradientTransformation,
    superbatch: Tree, *args: Any, memory_limit_mb: float = 0,
    wrt: Any = nnx.Param,
) -> Plan:
  """Sizes a jitted update at several k. It compiles, but runs no step.

  Args:
    loss_fn: as for `value_and_grad`.
    model: an NNX module or any pytree; real, or from `nnx.eval_shape`.
    tx: the optimizer.
    superbatch: arrays or `jax.ShapeDtypeStruct`s, with a row per example.
    *args: what `loss_fn` takes after the batch.
    memory_limit_mb: the MiB that one device has for the step; 0 for no limit.
    wrt: which variables are trained.
  """
  if not 0 <= memory_limit_mb < math.inf:
    raise ValueError(f'memory_limit_mb={memory_limit_mb} must be 0 or more.')
  steps = _Steps(loss_fn, model, tx, superbatch, args, wrt)
  ks, limit = steps.ks(), memory_limit_mb * memory.MIB
  parts = steps.parts('scan', 2)
  held = sum(parts.values()) - parts['accumulator']
  if 0 < limit < held:
    return Plan(None, [], [
        f'No k fits {memory_limit_mb:g} MiB. Before any gradient, the step '
        f'holds {mib(held)}.', _advice(parts, None)])

  @functools.cache
  def peak(method: str, k: int, donate: bool) -> int | None:
    program, inputs = steps.build(method, k, donate)
    return memory.peak_of(program, *inputs)

  def row(method: str, k: int) -> dict[str, Any]:
    donated = peak(method, k, True)
    size = sizing.with_peak(steps.parts(method, k), donated, donated)
    return {
        'method': method, 'k': k, 'examples': steps.rows // k, **vars(size),
        'peak_not_donated': peak(method, k, False)}

  if limit:
    k = sizing.smallest_fit(
        ks, lambda k: peak('scan', k, True) or math.inf, limit, held,
        parts['accumulator'])
    shown = [k or ks[-1]]
  else:
    k, shown = None, sorted({ks[len(ks) // 2], ks[-1]})
  rows = [row('none', 1), *(row('scan', k) for k in shown),
          row('multisteps', shown[0])]
  return Plan(k, rows, _conclude(rows, k, memory_limit_mb, parts))


class _Steps:
  """The steps that a reader would write, and the shapes to compile them for."""

  def __init__(
      self, loss_fn: Callable, model: Any, tx: optax.GradientTransformation,
      superbatch: Tree, args: tuple, wrt: Any,
  ) -> None:
    self._loss_fn, self._tx, self._wrt = loss_fn, tx, wrt
    self._weights = sizing.trained(model, wrt)
    self._model = model if sizing.is_nnx(model) else self._weights
    self._superbatch, self._args = superbatch, args
    # This refuses a superbatch that no k could split.
    jax.eval_shape(functools.partial(gradient.split, k=1), superbatch)
    self.rows = np.shape(jax.tree.leaves(superbatch)[0])[0]

  def ks(self) -> list[int]:
    """Returns each k that leaves every device a whole number of rows."""
    x = jax.tree.leaves(self._superbatch)[0]
    layout = getattr(x, 'sharding', None)
    return sizing.divisors(
        layout.shard_shape(x.shape)[0] if layout else self.rows)

  def parts(self, method: str, k: int) -> dict[str, int]:
    """Returns the bytes that stay while the step runs."""
    weights = memory.nbytes(self._weights)
    accumulates = k > 1 or method == 'multisteps'
    return {
        'params': weights,
        'model_state': memory.nbytes((self._model, self._arrays())) - weights,
        'optimizer_state': memory.nbytes(self._optimizer(self._tx)),
        'accumulator': accumulates * sizing.accumulator_bytes(self._weights),
        'batch': memory.nbytes(self._batch(method, k))}

  def build(self, method: str, k: int, donate: bool) -> tuple[Any, tuple]:
    """Returns the jitted step, and its arguments."""
    tx: Any = self._tx
    if method == 'multisteps':  # Stock, and called once per micro-batch.
      tx = optax.MultiSteps(tx, k)
    accumulate = gradient.value_and_grad(
        self._loss_fn, k if method == 'scan' else 1, wrt=self._wrt)

    def step(model: Any, optimizer: Any, batch: Tree, arrays: dict) -> Tree:
      args = [arrays.get(i, x) for i, x in enumerate(self._args)]
      scores, grads = accumulate(model, batch, *args)
      if isinstance(optimizer, nnx.Optimizer):
        optimizer.update(model, grads)
        return scores
      change, opt_state = tx.update(grads, optimizer, model)
      return optax.apply_updates(model, change), opt_state, scores

    return nnx.jit(step, donate_argnums=(0, 1) if donate else ()), (
        self._model, self._optimizer(tx), self._batch(method, k),
        self._arrays())

  def _arrays(self) -> dict[int, Tree]:
    """Returns those of `args` that a jitted step would be handed."""
    return {
        i: arg for i, arg in enumerate(self._args)
        if all(hasattr(x, 'dtype') for x in jax.tree.leaves(arg))}

  def _optimizer(self, tx: Any) -> Tree:
    """Returns an `nnx.Optimizer` or, for a plain pytree, Optax's state."""
    if sizing.is_nnx(self._model):
      shapes = sizing.abstract_optimizer(self._model, tx, self._wrt)
    else:
      shapes = jax.eval_shape(tx.init, self._weights)
    return sizing.sharded_like(shapes, self._weights)

  def _batch(self, method: str, k: int) -> Tree:
    rows = self.rows // k if method == 'multisteps' else self.rows
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (rows, *x.shape[1:]), jax.dtypes.canonicalize_dtype(
                x.dtype, allow_extended_dtype=True),
            sharding=getattr(x, 'sharding', None)),
        self._superbatch)


def _conclude(
    rows: list[dict[str, Any]], k: int | None, limit_mb: float,
    parts: dict[str, int],
) -> list[str]:
  whole, *_, scan, multisteps = rows
  if None in (scan['peak'], scan['peak_not_donated']):
    return ['XLA gives no sizes for these steps, or refuses to compile them.']
  limit, notes = limit_mb * memory.MIB, []

  if k == 1:
    notes.append(f"The whole batch fits in {limit_mb:g} MiB: don't accumulate.")
  elif k:
    notes.append(f'k = {k} is the smallest that fits in {limit_mb:g} MiB.')
  elif limit:
    notes.append(f'No k fits {limit_mb:g} MiB.')
  if k and scan['peak_not_donated'] > limit:
    notes.append('It fits only if the step donates the model and the '
                 'optimizer: nnx.jit(step, donate_argnums=(0, 1)).')
  if k and k > 1 and (multisteps['peak'] or math.inf) > limit:
    notes.append(f'optax.MultiSteps does not fit at k = {k}.')

  if k != 1:
    notes.append(_advice(parts, whole['peak'], scan))
  return notes


def _advice(
    parts: dict[str, int], whole: int | None, scan: dict | None = None
) -> str:
  """Says what limits the step, and what would help."""
  state = parts['params'] + parts['model_state'] + parts['optimizer_state']
  remedy = (
      'A smaller optimizer state would (Adafactor, or SGD), and so would LoRA, '
      'narrower weights, or sharding them over more devices.')
  if parts['batch'] > state and not (scan and scan['temporaries'] > state):
    return (f'The superbatch itself takes {mib(parts["batch"])}. Keep it on '
            'the host, and give value_and_grad a stream of micro-batches.')
  if not scan:
    return (f'The weights and the optimizer take {mib(state)}, so '
            f"accumulation won't help. {remedy}")

  fixed = (f'The weights and the optimizer take {mib(state)}, and the '
           f'accumulator {mib(parts["accumulator"])}, whatever k is')
  if whole and scan['peak'] > 0.9 * whole and scan['temporaries'] < state:
    return f"{fixed}. They dominate, so accumulation won't help. {remedy}"
  text = (f'{fixed}. Temporaries, such as activations, take '
          f'{mib(scan["temporaries"])} at k = {scan["k"]}.')
  if scan['temporaries'] < state:
    return f"{text} A larger k won't help much. {remedy}"
  if scan['examples'] > 1:
    return f'{text} A larger k would shrink them, and so would nnx.remat.'
  return f'{text} nnx.remat or smaller examples would shrink them.'
