"""One update beside its whole batch, for `watch` and the trainer alike."""

from collections.abc import Callable, Iterable, Sequence
import dataclasses
import io
import math
from typing import Any

import jax
import numpy as np

from gradaccum.accumulation import Tree
from gradaccum.measure import _check
from gradaccum.measure import _replay
from gradaccum.measure import _room
from gradaccum.measure import _table
from gradaccum.measure import _weight
from gradaccum.measure import memory
from gradaccum.measure import tables
from gradaccum.measure import trace

UNMEASURED = dict.fromkeys(_replay.FIELDS)


@dataclasses.dataclass(repr=False)
class Report:
  """What happened in one update. It prints as a table.

  Attributes:
    rows: a dict per micro-step, with the fields of trace.jsonl.
    weight: the name of the weight that the table follows.
    value_before: its value before the update.
    rate: the learning rate, if the update was plain SGD.
    gradients: how many numbers the gradient has.
    verdict: what `check` says, if the result is not the whole batch's.
    notes: what was skipped and why, and how to read the memory.
  """

  rows: list[trace.Row]
  weight: str
  value_before: float
  rate: float | None
  gradients: int
  verdict: _check.Verdict | None = None
  notes: list[str] = dataclasses.field(default_factory=list)

  @property
  def difference(self) -> float | None:
    """From the whole batch's gradient, over that one's norm."""
    return self.rows[-1].get('difference')

  def plot(self) -> Any:
    """Returns a Matplotlib figure of the memory over time."""
    from gradaccum.measure import plots  # Matplotlib is slow to import.

    return plots.memory_over_time(self.rows)

  def __repr__(self) -> str:
    lines = list(self.notes)
    if self.difference is not None:
      lines.insert(0, (
          f"All {self.gradients:,} gradients match the whole batch's, to "
          f'{self.difference:.0e}.' if self.difference <= _check.FLOAT32 else
          f"The gradient differs from the whole batch's by "
          f'{self.difference:.2g} of its size.'))
    if self.verdict is not None:
      lines.insert(self.difference is not None, self.verdict.text)
    table = _table.update(self.rows, self.weight, self.value_before, self.rate)
    return '\n'.join([table, *map(tables.prose, lines)])

  def _ipython_display_(self) -> None:
    """In a notebook, shows the table and then the picture."""
    from IPython import display

    print(self)
    if self.rows[0]['bytes_before'] is not None:
      picture = io.BytesIO()
      self.plot().savefig(picture, format='png')
      display.display(display.Image(picture.getvalue()))


class Rehearsal:
  """Replays an update and its whole batch, while the weights are unchanged.

  Attributes:
    split: the replay of the micro-batches; None if it was skipped.
    whole: that of the whole batch, likewise.
  """

  def __init__(
      self, replay: _replay.Replay | None, weights: Tree, state: Tree,
      batches: Sequence[Tree], whole: Callable[[], Tree] | None,
      explain: bool = True,
  ) -> None:
    """`whole()` gives the superbatch; with `explain`, causes are sought."""
    notes: list[str] = []
    self.split: _replay.Result | None = None
    self.whole: _replay.Result | None = None
    self._verdict, self._notes = None, notes
    if replay is None:
      return
    with _room.optional('measuring the memory', notes):
      self.split = replay.run(weights, state, batches)
    if whole is None:
      return
    with _room.optional('the whole batch', notes):
      superbatch = whole()
      self.whole = replay.run(weights, state, [superbatch])
    if not (explain and self.split and self.whole):
      return

    def run(groups: Sequence[np.ndarray]) -> Tree:
      batches = [_check.take(superbatch, group) for group in groups]
      return replay.run(weights, state, batches).grads

    if _difference(self.split.grads, self.whole.grads) > _check.FLOAT32:
      ends = np.cumsum([len(jax.tree.leaves(x)[0]) for x in batches])
      with _room.optional('the search for a cause', notes):
        # It holds several gradients on the host, in float64.
        if 10 * memory.nbytes(self.whole.grads) > _room.free_on_host():
          raise MemoryError('the host has too little memory')
        self._verdict = _check.diagnose(
            run, np.split(np.arange(ends[-1]), ends[:-1]))

  def report(
      self, rows: list[trace.Row], grads: Tree, weight: str,
      value_before: float, rate: float | None,
  ) -> Report:
    """Adds the measurements to the real update's rows, and compares `grads`."""
    for i, row in enumerate(rows):
      row.update(self.split.sizes[i] if self.split else UNMEASURED)
    gradients = 0
    if self.whole:
      leaves = jax.tree.leaves(self.whole.grads)
      gradients, size = sum(map(np.size, leaves)), _norm(leaves)
      rows[-1]['difference'] = _finite(_difference(grads, self.whole.grads))
      rows[-1]['whole_batch'] = {
          'loss': _finite(self.whole.loss),
          'grad_norm': _finite(size),
          'watched_grad': _finite(_weight.read(self.whole.grads, weight)),
          **self.whole.sizes[0]}
      if rows[-1]['difference'] is None:
        self._notes.append('A gradient of zeros or NaNs proves nothing.')
    return Report(
        rows, weight, value_before, rate, gradients, self._verdict, self._notes)


def _difference(grads: Tree, whole: Tree) -> float:
  ours, theirs = map(jax.tree.leaves, (grads, whole))
  return _norm(map(np.subtract, ours, theirs)) / (_norm(theirs) or math.nan)


def _norm(arrays: Iterable[Any]) -> float:
  """An array at a time, since all of a large model may not fit again."""
  return math.sqrt(sum(np.square(x, dtype=float).sum() for x in arrays))


def _finite(x: Any) -> float | None:
  return float(x) if math.isfinite(x) else None
