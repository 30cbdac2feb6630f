"""`gradaccum.plan`: which k fits a model, from its shapes alone."""

from collections.abc import Callable, Iterator
import dataclasses
import math
from typing import Any

from flax import nnx
import optax

from gradaccum.measure import footprint, gpus, memory, plots, sizing, tables
from gradaccum.measure.memory import Tree
from gradaccum.measure.report import display
from gradaccum.measure.sizing import Row
from gradaccum.measure.tables import mib

_REMEDIES = 'docs/memory.md has remedies to try with `footprint`.'
_LEFT_OUT = (
  "That counts the step's arrays only. Leave room for the runtime, the "
  'compiler, other data, arrays that loss_fn closes over, and fragmentation.'
)


@dataclasses.dataclass(repr=False)
class Plan:
  """What an update would need, by XLA's estimate. It prints as a table.

  Attributes:
    k: the smallest at which a donated `value_and_grad` step fits the limit.
    rows: for each step that was sized, its `method`, `k`, `examples` per
      forward pass, `peak` and `peak_not_donated`, and the parts of `peak`.
    notes: what follows from them, as lines of text.
    device: what the figures are for, such as 'one T4'.
    memory_limit_mb: the limit, or 0 if there is none.
  """

  k: int | None
  rows: list[Row]
  notes: list[str]
  device: str
  memory_limit_mb: float

  def plot(self) -> Any:
    """Returns a Matplotlib figure of where the bytes go."""
    return plots.breakdown(
      {f'{_name(row)}, k = {row["k"]}': row for row in self.rows},
      self.memory_limit_mb,
      self.device,
    )

  def __repr__(self) -> str:
    table = tables.grid(
      [
        ['method', 'k', 'examples at once', "XLA's peak", 'not donated'],
        *(
          [
            _name(row),
            row['k'],
            f'{row["examples"]:,}',
            mib(row['peak']),
            mib(row['peak_not_donated']),
          ]
          for row in self.rows
        ),
      ]
    )
    notes = [x if '\n' in x else tables.prose(x) for x in self.notes]
    lines = [table, *notes] if self.rows else notes
    return '\n'.join([f'An estimate for {self.device}.', *lines])

  def _ipython_display_(self) -> None:
    display(self, self.plot() if self.rows else None)


def plan(
  loss_fn: Callable,
  model: Any,
  tx: Any,
  superbatch: Tree,
  *args: Any,
  memory_limit_mb: float = 0,
  wrt: Any = nnx.Param,
  gpu: str | None = None,
) -> Plan:
  """Sizes a jitted update at several k. It compiles, but runs no step.

  Args:
    loss_fn: as for `value_and_grad`.
    model: an NNX module or any pytree; real, or from `nnx.eval_shape`.
    tx: an Optax optimizer; or a `MultiSteps`, `nnx.Optimizer` or `TrainState`,
      whose inner optimizer is used.
    superbatch: arrays or `jax.ShapeDtypeStruct`s, with examples on axis 0.
    *args: what `loss_fn` takes after the batch.
    memory_limit_mb: the MiB that one device has for the step. At 0 there is no
      limit or, with `gpu`, the share of its memory that JAX claims by default.
    wrt: which variables are trained. An `nnx.Optimizer` brings its own.
    gpu: one to compile for, such as 't4' or 'h100'. It need not be there.
  """
  if not 0 <= memory_limit_mb < math.inf:
    raise ValueError(f'memory_limit_mb={memory_limit_mb} must be 0 or more.')
  if hasattr(model, 'apply_gradients'):
    raise TypeError(
      '`model` is a TrainState. Pass its `params` as the model, '
      'and the state itself as `tx`.'
    )
  if isinstance(tx, nnx.Optimizer) and wrt is nnx.Param:
    wrt = tx.wrt
  if gpu is not None:
    claimed = gpus.limit_mb(gpu)  # This also checks the name.
    memory_limit_mb = memory_limit_mb or claimed

  steps = sizing.Steps(loss_fn, model, _inner(tx), superbatch, args, wrt, gpu)
  k, rows, notes = (
    _with_limit(steps, memory_limit_mb)
    if memory_limit_mb
    else _without_limit(steps)
  )
  if len(steps.ks) == 2 and steps.ks[1] > 2 and k != 1:
    notes.append(
      f'No smaller k splits {steps.examples:,} examples evenly. Pad '
      'the superbatch, and mask the padding, to allow one.'
    )
  return Plan(k, rows, notes, steps.device, memory_limit_mb)


def _inner(tx: Any) -> optax.GradientTransformationExtraArgs:
  """Returns the optimizer itself, without whatever holds or wraps it."""
  for name in 'tx', 'inner_opt':
    tx = getattr(tx, name, tx)
  if not (hasattr(tx, 'init') and hasattr(tx, 'update')):
    raise TypeError(
      'tx must be an Optax optimizer, such as optax.adam(1e-3), '
      f'not a {type(tx).__name__}.'
    )
  return optax.with_extra_args_support(tx)


def _without_limit(steps: sizing.Steps) -> tuple:
  ks = steps.ks
  rows = steps.rows(sorted({ks[len(ks) // 2], ks[-1]}))
  whole, best = rows[0], _lowest(rows)
  notes = [f'The lowest peak is {_itemised(best)}.']
  if whole['peak'] and best['peak'] > 0.9 * whole['peak']:
    notes.append(f'Accumulation saves less than 10% here. {_REMEDIES}')
  return None, rows, notes


def _with_limit(steps: sizing.Steps, limit_mb: float) -> tuple:
  room, limit, ks = f'{limit_mb:.10g} MiB', limit_mb * memory.MIB, steps.ks
  state = steps.model, steps.state, steps.arg_arrays
  if (held := memory.nbytes(state)) > limit:
    largest = footprint.group(
      (memory.shard_shape(x), x.dtype, memory.nbytes(x))
      for x in memory.arrays(state)
      if hasattr(x, 'dtype')
    )
    return (
      None,
      [],
      [
        f'No k fits {room}. The model and the optimizer alone take '
        f"{mib(held)}, and accumulation can't shrink those.",
        footprint.table(largest, held),
        _REMEDIES,
      ],
    )

  k: Any = 1
  if steps.fits('none', 1, limit):
    notes = [f"The whole batch fits in {room}: don't accumulate. {_LEFT_OUT}"]
  elif k := steps.smallest_k('scan', ks[1:], limit):
    notes = [f'k = {k} is the smallest that fits in {room}. {_LEFT_OUT}']
  elif streamed := steps.smallest_k(sizing.OURS, ks[1:], limit):
    return (
      None,
      steps.rows([streamed]),
      [
        f'No k fits {room} with the scan. {sizing.OURS} takes one micro-batch '
        f'at a time, and fits at k = {streamed} if the step donates.',
        _LEFT_OUT,
      ],
    )
  else:
    rows = steps.rows(ks[-1:])
    return None, rows, [*_why_none_fits(steps, _lowest(rows), room, limit)]

  rows = steps.rows([k])
  if (steps.peak('scan', k, donate=False) or math.inf) > limit:
    notes.append(
      'It fits only if the step donates the model and the '
      'optimizer: nnx.jit(step, donate_argnums=(0, 1)).'
    )
  notes += [
    f'{_name(row)} does not fit at k = {k}.'
    for row in rows[2:]
    if not steps.fits(row['method'], k, limit)
  ]
  return k, rows, notes


def _why_none_fits(
  steps: sizing.Steps, best: Row, room: str, limit: float
) -> Iterator[str]:
  yield f'No k fits {room}. The lowest peak is {_itemised(best)}.'
  step = steps.build(best['method'], best['k'])
  report = footprint.footprint(*step, gpu=steps.gpu)
  yield footprint.table(report.largest, best['peak'])
  if best['k'] == steps.ks[-1] and best['peak'] - best['temporaries'] <= limit:
    yield 'Even with one example at a time, the temporaries are too large.'
  yield _REMEDIES


def _name(row: Row) -> str:
  return 'optax.MultiSteps' if row['method'] == 'multisteps' else row['method']


def _lowest(rows: list[Row]) -> Row:
  if not (sized := [row for row in rows if row['peak']]):
    raise RuntimeError(
      'XLA sized none of the steps. Any errors of its own are in the log.'
    )
  return min(sized, key=lambda row: row['peak'])


def _itemised(row: Row) -> str:
  method = _name(row) if row['k'] > 1 else 'the whole batch'
  parts = ', '.join(
    f'{label} {mib(row[name])}'
    for name, label in tables.PARTS.items()
    if row[name]
  )
  return f'{mib(row["peak"])}, for {method} at k = {row["k"]}: {parts}'
