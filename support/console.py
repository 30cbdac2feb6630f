"""Prints lines, and a progress bar that they don't disturb."""

from collections.abc import Iterable
import os
import sys

from tqdm import tqdm

from support import hosts


def say(text: str) -> None:
  """Prints the text. The first host speaks for all."""
  if not hosts.is_first():
    return
  try:
    tqdm.write(printable(text))
    sys.stdout.flush()
  except BrokenPipeError:
    # Ctrl-C also ends a `| tee`. The run must live on until it has saved.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def printable(text: str) -> str:
  """Puts `?` for those bytes of a file's name that aren't UTF-8."""
  return text.encode(errors='replace').decode()


def progress(first_step: int, last_step: int) -> Iterable[int]:
  """Counts up to and including `last_step`, with a bar if anyone watches."""
  is_watched = sys.stdout.isatty() or 'ipykernel' in sys.modules
  return tqdm(
    range(first_step, last_step + 1),
    initial=first_step - 1,
    total=last_step,
    unit='update',
    file=sys.stdout,
    leave=False,
    disable=not is_watched,
  )
