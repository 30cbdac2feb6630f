"""How far a job is: a bar on a terminal or in a notebook, lines in a pipe."""

import sys
import time

from tqdm import tqdm

from gradaccum import parallel
from gradaccum.run.logs import say

_SECONDS_BETWEEN_LINES = 10


class Progress:
  """Counts up to `total` of some `unit`."""

  def __init__(self, unit: str, total: int) -> None:
    self._live = parallel.is_first_host() and (
        sys.stdout.isatty() or 'ipykernel' in sys.modules)
    self._unit, self._total, self._last_line = unit, total, 0.0
    self._bar: tqdm | None = None

  def show(self, done: int, note: str = '') -> None:
    if self._live:
      if self._bar is None:
        self._bar = tqdm(
            total=self._total, initial=done, unit=self._unit, file=sys.stdout,
            leave=False)
      self._bar.set_postfix_str(note, refresh=False)
      self._bar.update(done - self._bar.n)
    elif not self._last_line:
      self._last_line = time.monotonic()
    elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
      self._last_line = time.monotonic()
      say(f'  {self._unit} {done}/{self._total}  {note}'.rstrip())

  def close(self) -> None:
    if self._bar is not None:
      self._bar.close()
