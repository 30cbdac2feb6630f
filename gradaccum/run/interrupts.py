"""Holds Ctrl-C and SIGTERM back until the run is saved, between updates."""

from collections.abc import Callable, Iterator
import contextlib
import signal
import threading
from typing import Any

from gradaccum import parallel


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
  """Yields `interrupted()`, and delivers the signal once the block is done.

  A second signal is delivered at once.
  """
  caught: list[int] = []
  handlers: dict[int, Any] = {}

  def restore() -> None:
    for number, handler in handlers.items():
      signal.signal(number, handler or signal.SIG_DFL)

  def hold(number: int, _: object) -> None:
    caught.append(number)
    restore()

  if threading.current_thread() is threading.main_thread():
    for number in signal.SIGINT, signal.SIGTERM:
      if signal.getsignal(number) != signal.SIG_IGN:  # As in a background job.
        handlers[number] = signal.signal(number, hold)
  try:
    yield lambda: parallel.any_host(bool(caught))
  finally:
    restore()
  if caught:
    signal.raise_signal(caught[0])
