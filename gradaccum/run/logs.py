"""Where lines go: the console, JSON lines and TensorBoard. First host only."""

from collections.abc import Iterator
import json
import os
import pathlib
import sys
import time
from typing import Any

from tqdm import tqdm

from gradaccum import parallel

EVENTS = 'events.out.tfevents.*.gradaccum'
_COUNTERS = ('updates', 'update', 'examples_seen')
_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
  """Prints, above the progress bar if there is one."""
  if parallel.is_first_host():
    try:
      with tqdm.external_write_mode():
        print(text, flush=True)
    except BrokenPipeError:  # Ctrl-C ends `| tee` first. We have yet to save.
      os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Progress:
  """How far a job is: a bar on a terminal or in a notebook, lines in a pipe."""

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


def write_text(path: pathlib.Path, text: str) -> None:
  """Replaces a file at one stroke, so that a kill can't leave half of it."""
  if parallel.is_first_host():
    partial = path.with_name(f'.{path.name}.partial')
    partial.write_text(text, encoding='utf-8')
    partial.replace(path)


def write_json(path: pathlib.Path, value: Any) -> None:
  write_text(path, json.dumps(value, indent=2) + '\n')


def read_lines(path: pathlib.Path) -> Iterator[dict[str, Any]]:
  """Yields the records of a .jsonl file, passing over any that a kill tore."""
  if path.exists():
    with path.open('rb') as file:
      for line in file:
        try:
          yield json.loads(line)
        except ValueError:
          continue


class Logs:
  """metrics.jsonl and trace.jsonl, mirrored as TensorBoard events."""

  def __init__(self, folder: pathlib.Path) -> None:
    self._folder = folder
    self._events: Any = None

  def rewind(self, updates: int) -> None:
    """Cuts the logs back to `updates`: the run will repeat any later ones."""
    for name, counter in ('metrics', 'updates'), ('trace', 'update'):
      path = self._folder / f'{name}.jsonl'
      write_text(path, ''.join(
          json.dumps(line) + '\n'
          for line in read_lines(path) if line[counter] <= updates))

  def append(self, name: str, lines: list[dict[str, Any]]) -> None:
    """Adds lines to 'metrics' or 'trace'."""
    if not parallel.is_first_host():
      return
    with (self._folder / f'{name}.jsonl').open('a', encoding='utf-8') as file:
      file.writelines(json.dumps(line) + '\n' for line in lines)
    for line in lines:
      self._mirror(name, line)

  def open_events(self) -> None:
    """Starts the events over from the logs, so that none is ever doubled."""
    if not parallel.is_first_host():
      return
    # It would spend seconds importing PyTorch, for one type annotation.
    hidden = sys.modules.setdefault('torch', None) is None  # type: ignore[arg-type]
    try:
      import tensorboardX
    except ImportError:
      say('tensorboardX is not installed, so this run writes no TensorBoard '
          'events.')
      return
    finally:
      if hidden:
        del sys.modules['torch']
    for path in self._folder.glob(EVENTS):
      path.unlink()
    self._events = tensorboardX.SummaryWriter(
        str(self._folder.absolute()), filename_suffix='.gradaccum',
        flush_secs=10)
    for name in 'metrics', 'trace':
      for line in read_lines(self._folder / f'{name}.jsonl'):
        self._mirror(name, line)

  def close(self) -> None:
    if self._events:
      self._events.close()

  def _mirror(self, name: str, line: dict[str, Any]) -> None:
    """Plots against examples seen, on which runs of any batch size line up."""
    if not self._events:
      return
    prefix = 'trace/' if name == 'trace' else ''
    for key, value in line.items():
      scalars = (
          {f'{key}/{layer}': x for layer, x in value.items()}
          if isinstance(value, dict) else {prefix + key: value})
      for tag, x in scalars.items():
        if isinstance(x, int | float) and key not in _COUNTERS:
          self._events.add_scalar(tag, float(x), line['examples_seen'])
