"""`gradaccum.plan`: which k fits a model, from its shapes alone."""

import dataclasses
import math
from typing import NamedTuple, TypeAlias

from flax import nnx
from flax.training.train_state import TrainState
from matplotlib.figure import Figure
import optax

from gradaccum.core.flat import LossFn
from gradaccum.measure import (
  advice,
  footprint,
  gpus,
  memory,
  paste,
  plots,
  progress,
  sizing,
  tables,
)
from gradaccum.measure.memory import Tree
from gradaccum.measure.report import display
from gradaccum.measure.sizing import Row
from gradaccum.measure.tables import mib
from gradaccum.multisteps import MultiSteps

_THIN_MARGIN = 0.05  # With less of the limit to spare, the table says so.
_LEAVE_ROOM = (
  "That counts the step's arrays only. Leave room for the runtime, the "
  'compiler, other data, arrays that the loss closes over, and fragmentation.'
)

Optimizer: TypeAlias = (
  optax.GradientTransformation
  | optax.MultiSteps
  | MultiSteps
  | nnx.Optimizer
  | TrainState
)


@dataclasses.dataclass(repr=False)
class Plan:
  """What an update would need, by XLA's estimate. It prints as a table.

  Attributes:
    k: the smallest at which a donated `value_and_grad` step fits the limit.
      None if no k fits, or if there is no limit.
    rows: the sizes of the whole batch, the scan, and both `MultiSteps`.
    notes: what follows from them, in words.
    device: what the figures are for, such as 'one T4'.
    memory_limit_mb: the limit, or 0 if there is none.
    missed: the scan at the largest k that doesn't fit. None if that k is 1,
      which is the first of `rows`, or if there is no `k`.
    code: the source of a training step for `k`, if there is one.
  """

  k: int | None
  rows: list[Row]
  notes: list[str]
  device: str
  memory_limit_mb: float
  missed: Row | None = None
  code: str | None = None

  def plot(self) -> Figure:
    """Returns a Matplotlib figure of where the bytes go."""
    bars = {
      sizing.describe(row['method'], row['k']): row for row in self._shown()
    }
    return plots.breakdown(bars, self.memory_limit_mb, self.device)

  def __repr__(self) -> str:
    paragraphs = [f'An estimate for {self.device}.']
    if self.rows:
      paragraphs.append(self._table())
    paragraphs += self.notes
    if self.code:
      paragraphs += ['The step to paste:', self.code]
    return tables.page(paragraphs)

  def _ipython_display_(self) -> None:
    display(self, self.plot() if self.rows else None)

  def _shown(self) -> list[Row]:
    rows = [*self.rows, self.missed] if self.missed else self.rows
    return sorted(rows, key=lambda row: row['k'])

  def _table(self) -> str:
    header = ['method', 'k', 'examples at once', 'not donated', "XLA's peak"]
    if self.memory_limit_mb:
      header.append('does it fit?')

    lines = [header]
    for row in self._shown():
      cells = [
        sizing.NAMES[row['method']],
        str(row['k']),
        f'{row["examples"]:,}',
        '-' if row is self.missed else mib(row['peak_not_donated']),
        mib(row['peak']),
      ]
      if self.memory_limit_mb:
        cells.append(_margin(row['peak'], self.memory_limit_mb))
      lines.append(cells)
    return tables.grid(lines)


def plan(
  loss_fn: LossFn,
  model: Tree,
  tx: Optimizer,
  superbatch: Tree,
  *args: Tree,
  memory_limit_mb: float = 0,
  wrt: nnx.filterlib.Filter = nnx.Param,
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
    default_limit_mb = gpus.limit_mb(gpu)  # This also checks the name.
    memory_limit_mb = memory_limit_mb or default_limit_mb

  with progress.counter('Compiling step') as announce:
    steps = sizing.Steps(
      loss_fn, model, _unwrap(tx), superbatch, args, wrt, gpu, announce
    )
    if memory_limit_mb:
      k, rows, notes, missed = _search(steps, memory_limit_mb)
    else:
      k, rows, notes, missed = _survey(steps)

  only_one_split = len(steps.ks) == 2 and steps.ks[1] > 2
  if only_one_split and k != 1:
    notes.append(
      f'No smaller k splits {steps.examples:,} examples evenly. Pad '
      'the superbatch, and mask the padding, to allow one.'
    )
  code = paste.training_step(steps, k) if k else None
  return Plan(k, rows, notes, steps.device, memory_limit_mb, missed, code)


def _unwrap(tx: Optimizer) -> optax.GradientTransformationExtraArgs:
  """Returns the optimizer itself, without whatever holds or wraps it."""
  held = getattr(tx, 'tx', tx)  # By an nnx.Optimizer or a TrainState.
  inner = getattr(held, 'inner_opt', held)  # Inside a MultiSteps.
  if not (hasattr(inner, 'init') and hasattr(inner, 'update')):
    raise TypeError(
      'tx must be an Optax optimizer, such as optax.adam(1e-3), '
      f'not a {type(inner).__name__}.'
    )
  return optax.with_extra_args_support(inner)


class _Findings(NamedTuple):
  k: int | None
  rows: list[Row]
  notes: list[str]
  missed: Row | None = None


def _survey(steps: sizing.Steps) -> _Findings:
  """With no limit to meet, sizes a middling k and the largest."""
  middle_k = steps.ks[len(steps.ks) // 2]
  rows = steps.rows(sorted({middle_k, steps.ks[-1]}))
  whole_batch = rows[0]
  lowest = _lowest(rows)

  verdict = _describe_lowest(lowest)
  if _peak(lowest) > 0.9 * _peak(whole_batch):
    verdict += ' Accumulation saves less than 10% here.'
  return _Findings(None, rows, [verdict, _what_to_try(steps, lowest)])


def _search(steps: sizing.Steps, limit_mb: float) -> _Findings:
  """Tries the whole batch, then the scan, and then `MultiSteps`."""
  limit = limit_mb * memory.MIB
  room = f'{limit_mb:,.10g} MiB'

  if memory.nbytes(steps.resident) > limit:
    return _Findings(None, [], _too_large_for_any_k(steps, room))

  if steps.fits(sizing.WHOLE, 1, limit):
    [whole_batch] = steps.rows([])
    verdict = f"The whole batch fits in {room}: don't accumulate."
    notes = [_with_caveats(verdict, whole_batch, limit)]
    return _Findings(1, [whole_batch], notes)

  if k := steps.smallest_k(sizing.SCAN, limit):
    rows = steps.rows([k])
    scan = rows[1]
    verdict = f'k = {k} is the smallest that fits in {room}.'
    notes = [_with_caveats(verdict, scan, limit), _what_to_try(steps, scan)]

    previous_k = steps.ks[steps.ks.index(k) - 1]
    missed = steps.row(sizing.SCAN, previous_k) if previous_k > 1 else None
    return _Findings(k, rows, notes, missed)

  if k := steps.smallest_k(sizing.OURS, limit):
    verdict = (
      f'No k fits {room} with value_and_grad. gradaccum.MultiSteps takes '
      f'one micro-batch at a time, and fits at k = {k} if the step donates. '
      'docs/recipes.md has such a step: "Your own step, with `MultiSteps`".'
    )
    return _Findings(None, steps.rows([k]), [f'{verdict} {_LEAVE_ROOM}'])

  rows = steps.rows([steps.ks[-1]])
  lowest = _lowest(rows)
  verdict = f'No k fits {room}. {_describe_lowest(lowest)}'
  return _Findings(None, rows, [verdict, _what_to_try(steps, lowest)])


def _too_large_for_any_k(steps: sizing.Steps, room: str) -> list[str]:
  resident_bytes = memory.nbytes(steps.resident)
  largest = footprint.group(memory.shards(steps.resident))
  return [
    f'No k fits {room}. The model and the optimizer alone take '
    f"{mib(resident_bytes)}, and accumulation can't shrink those. "
    f'See "{advice.WEIGHTS}" in docs/memory.md.',
    footprint.array_table(largest, resident_bytes),
  ]


def _with_caveats(verdict: str, row: Row, limit: float) -> str:
  if (row['peak_not_donated'] or math.inf) > limit:
    verdict += ' It fits only if the step donates the model and the optimizer.'
  return f'{verdict} {_LEAVE_ROOM}'


def _what_to_try(steps: sizing.Steps, row: Row) -> str:
  report = steps.footprint(row['method'], row['k'])
  state_bytes = row['params'] + row['model_state'] + row['optimizer_state']
  if row['method'] != sizing.SCAN:  # Only the scan's accumulator is temporary.
    state_bytes += row['accumulator']

  arguments = [
    advice.Share(
      state_bytes,
      "the weights and the optimizer's state",
      f'See "{advice.WEIGHTS}".',
    )
  ]
  if row['batch'] > advice.NOTABLE * report.peak:
    cure = f'See "{advice.SPLIT}".'
    arguments.append(advice.Share(row['batch'], 'the batch itself', cure))

  return advice.what_to_try(
    f'the peak of {sizing.describe(row["method"], row["k"])}',
    report.peak,
    arguments,
    report.temporary_parts,
    can_split=False,  # The table shows what k can do.
  )


def _peak(row: Row) -> float:
  """A step that XLA could not size counts as too large."""
  return row['peak'] or math.inf


def _lowest(rows: list[Row]) -> Row:
  lowest = min(rows, key=_peak)
  if lowest['peak'] is None:
    raise RuntimeError(
      'XLA sized none of the steps. Any errors of its own are in the log.'
    )
  return lowest


def _describe_lowest(row: Row) -> str:
  step = sizing.describe(row['method'], row['k'])
  return f'The lowest peak is {mib(row["peak"])}, for {step}.'


def _margin(peak: int | None, limit_mb: float) -> str:
  """Says whether a peak fits, and if not, by how much it misses."""
  if peak is None:
    return 'unknown'
  limit = limit_mb * memory.MIB
  if peak <= (1 - _THIN_MARGIN) * limit:
    return 'yes'
  if peak <= limit:
    spare = math.floor(limit - peak)
    return f'only just: {mib(spare)} to spare'
  excess = math.ceil(peak - limit)
  return f'{mib(excess)} over ({tables.percent(excess / limit)})'
