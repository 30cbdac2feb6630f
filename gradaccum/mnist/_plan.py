"""How a run's examples fall into updates and epochs."""

import dataclasses
import math

from ml_collections import ConfigDict


@dataclasses.dataclass(frozen=True)
class Plan:
  """Updates count from 1; `examples` is the size of the training set."""

  config: ConfigDict
  examples: int

  @property
  def per_epoch(self) -> int:
    return math.ceil(self.examples / self.config.batch_size)

  @property
  def total(self) -> int:
    return self.config.num_epochs * self.per_epoch

  @property
  def last(self) -> int:
    """The update after which the run stops."""
    limit = self.config.max_updates
    return min(self.total, limit) if limit >= 0 else self.total

  def examples_before(self, update: int) -> int:
    epoch, done = divmod(update - 1, self.per_epoch)
    return epoch * self.examples + done * self.config.batch_size

  def is_traced(self, update: int) -> bool:
    return is_traced(update, self.config.trace_every, self.per_epoch)

  def is_printed(self, update: int) -> bool:
    """True for the first update, and the first of a short superbatch."""
    short = self.examples % self.config.batch_size != 0
    return update == 1 or (update == self.per_epoch and short)


def is_traced(update: int, every: int, per_epoch: int) -> bool:
  """True for updates 1, 1 + every, ... and the first epoch's last."""
  return every > 0 and ((update - 1) % every == 0 or update == per_epoch)
