"""`gradaccum.tables` and `gradaccum.run.tables`."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from gradaccum._released import trace
from gradaccum.measure import _report
from gradaccum.measure.tables import *
from gradaccum.run import _journal
from gradaccum.run._budget import footprints as footprints
from gradaccum.run._compare import SWEEPS as SWEEPS
from gradaccum.run._compare import sweeps as sweeps

plan, epoch = _journal.describe, _journal.describe_epoch


def micro_steps(rows: Sequence[trace.Row], config: ConfigDict) -> str:
  """Shows one traced update. Rows that a release stored lack the sums."""
  del config
  full, so_far = [], 0
  for row in rows:
    so_far += row['examples']
    full.append({
        'watched_grad_sum': (row['watched_grad'] or 0) * row['examples'],
        'watched_accumulator': (row['watched_mean'] or 0) * so_far, **row})
  before = rows[0]['watched_value'] if len(rows) > 1 else None
  return _report.table(full, trace.WATCHED, before, None)


def noise_scale(value: float | None) -> str:
  if value is None:
    return ('Gradient noise scale: unavailable. It needs k > 1 and enough '
            'traced updates.')
  return f'Gradient noise scale: about {value:,.0f} examples.'
