"""Holds Ctrl-C and SIGTERM back until the run has been saved."""

from collections.abc import Iterator
import contextlib
import signal
import threading
from types import FrameType

from support import hosts


class Stop:
  """Remembers a signal."""

  def __init__(self) -> None:
    self.signal_number: int | None = None

  def handle(self, signal_number: int, _: FrameType | None) -> None:
    if self.signal_number is not None:  # A second signal doesn't wait.
      raise KeyboardInterrupt
    self.signal_number = signal_number

  def is_requested(self) -> bool:
    """Whether any host has had a signal. All of them must ask together."""
    return hosts.is_true_on_any(self.signal_number is not None)


@contextlib.contextmanager
def hold_signals() -> Iterator[Stop]:
  """Notes a signal during the block, and lets it take effect at the end."""
  stop = Stop()
  earlier_handlers = {}
  # Only the main thread may set handlers.
  if threading.current_thread() is threading.main_thread():
    for number in signal.SIGINT, signal.SIGTERM:
      # A signal that is ignored, as in a background job, stays ignored.
      if signal.getsignal(number) != signal.SIG_IGN:
        earlier_handlers[number] = signal.signal(number, stop.handle)

  try:
    yield stop
  finally:
    for number, handler in earlier_handlers.items():
      signal.signal(number, handler or signal.SIG_DFL)

  if stop.signal_number is not None:
    signal.raise_signal(stop.signal_number)
