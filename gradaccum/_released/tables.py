"""`gradaccum.tables`, which is now two modules."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from gradaccum._released import trace
from gradaccum.measure import _table
from gradaccum.measure.tables import *
from gradaccum.run.tables import *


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
  return _table.update(full, trace.WATCHED, before, None)


def noise_scale(value: float | None) -> str:
  if value is None:
    return ('Gradient noise scale: unavailable. It needs k > 1 and enough '
            'traced updates.')
  return f'Gradient noise scale: about {value:,.0f} examples.'
