"""Says where an update stands in the run. Updates count from 1."""

import dataclasses
import math
from typing import Self

from ml_collections import ConfigDict

from support import InputError

_MOST_UPDATES = 2**31 - 1  # Optax counts them in 32 bits.


@dataclasses.dataclass(frozen=True)
class Timeline:
  examples_per_epoch: int
  batch_size: int
  updates_per_epoch: int
  last_step: int
  trace_every: int

  @classmethod
  def from_config(cls, config: ConfigDict, examples_per_epoch: int) -> Self:
    updates_per_epoch = math.ceil(examples_per_epoch / config.batch_size)
    last_step = config.num_epochs * updates_per_epoch
    if last_step > _MOST_UPDATES and config.schedule != 'constant':
      raise InputError(
        f'num_epochs={config.num_epochs} gives more updates than a schedule '
        f'can count. Use at most {_MOST_UPDATES // updates_per_epoch}, or '
        'schedule=constant.'
      )

    last_step = min(last_step, _MOST_UPDATES)
    if config.max_updates >= 0:
      last_step = min(last_step, config.max_updates)
    return cls(
      examples_per_epoch,
      config.batch_size,
      updates_per_epoch,
      last_step,
      config.trace_every,
    )

  def prints_table(self, step: int) -> bool:
    """The first and the last update of the first epoch are printed."""
    return self.trace_every > 0 and step in (1, self.updates_per_epoch)

  def ends_epoch(self, step: int) -> bool:
    return step % self.updates_per_epoch == 0

  def is_traced(self, step: int) -> bool:
    """Whether the update goes into trace.jsonl."""
    if self.trace_every == 0:
      return False
    return self.prints_table(step) or (step - 1) % self.trace_every == 0

  def examples_seen(self, step: int, rows_done: int) -> int:
    """Counts the real examples so far, some rows into an update."""
    earlier_epochs, earlier_updates = divmod(step - 1, self.updates_per_epoch)
    rows_in_epoch = earlier_updates * self.batch_size + rows_done
    examples_in_epoch = min(rows_in_epoch, self.examples_per_epoch)
    return earlier_epochs * self.examples_per_epoch + examples_in_epoch
