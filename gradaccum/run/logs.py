"""The run's JSON files and TensorBoard events. Only the first host writes."""

from collections.abc import Iterator
import json
import pathlib
import re
import sys
from typing import Any

from gradaccum import parallel
from gradaccum.run.console import say

EVENTS = 'events.out.tfevents.*.gradaccum'
REWOUND = 'rewound.txt'
# What every release's lines have. The first two tell them from a user's own.
_FIELDS = {
    'metrics': ('updates', 'epoch', 'examples_seen', 'train_loss', 'test_loss'),
    'trace': ('update', 'micro_step', 'examples_seen', 'examples', 'loss',
              'grad_norm', 'accum_norm', 'watched_grad', 'watched_mean')}
# A user may have edited a log. These settings carry any bytes through.
_VERBATIM: dict[str, Any] = {'encoding': 'utf-8', 'errors': 'surrogateescape'}


def write_text(path: pathlib.Path, text: str) -> None:
  """Replaces a file at one stroke, so that a kill can't leave half of it."""
  if parallel.is_first_host():
    partial = path.with_name(f'.{path.name}.partial')
    partial.write_bytes(text.encode(**_VERBATIM))
    partial.replace(path)


def write_json(path: pathlib.Path, value: Any) -> None:
  write_text(path, json.dumps(value, indent=2) + '\n')


def read(folder: pathlib.Path, name: str) -> list[dict[str, Any]]:
  """Returns the run's own lines of the log 'metrics' or 'trace'."""
  return [line for _, line in _pieces(folder / f'{name}.jsonl')
          if line.keys() >= set(_FIELDS[name])]


def _pieces(path: pathlib.Path) -> Iterator[tuple[str, dict[str, Any]]]:
  """Yields the text line by line, each with the JSON object in it, or `{}`.

  An object that a formatter has spread over several lines is one piece.
  """
  text = path.read_bytes().decode(**_VERBATIM) if path.exists() else ''
  decoder, start = json.JSONDecoder(), 0
  blank: Any = re.compile('[ \t\ufeff]*')
  while start < len(text):
    try:
      value, end = decoder.raw_decode(text, blank.match(text, start).end())
    except ValueError:
      value, end = None, start
    end = text.find('\n', end) + 1 or len(text)
    yield text[start:end], value if isinstance(value, dict) else {}
    start = end


class Logs:
  """metrics.jsonl and trace.jsonl, mirrored as TensorBoard events."""

  def __init__(self, folder: pathlib.Path, updates: int) -> None:
    """Opens the logs of a run that has made so many updates."""
    self._folder = folder
    self._events: Any = None
    if parallel.is_first_host():
      for name in _FIELDS:
        self._rewind(name, updates)
      self._open_events()

  def append(self, name: str, lines: list[dict[str, Any]]) -> None:
    """Adds lines to 'metrics' or 'trace'."""
    if parallel.is_first_host():
      self._add(f'{name}.jsonl', [json.dumps(line) + '\n' for line in lines])
      self._mirror(name, lines)

  def close(self) -> None:
    if self._events:
      self._events.close()

  def _add(self, file_name: str, texts: list[str]) -> None:
    with (self._folder / file_name).open('ab') as file:
      file.write(''.join(texts).encode(**_VERBATIM))

  def _rewind(self, name: str, updates: int) -> None:
    """Sets aside the lines that the run will repeat, and one that is torn."""
    path, (counter, second, *_) = self._folder / f'{name}.jsonl', _FIELDS[name]
    kept: list[str] = []
    removed: list[str] = []
    for text, line in _pieces(path):
      update = line.get(counter) if second in line else None
      later = isinstance(update, int | float) and update > updates
      torn = not line and text.startswith('{') and not text.endswith('\n')
      text = text.removesuffix('\n') + '\n'
      (removed if later or torn else kept).append(text)
    if removed:
      self._add(REWOUND, removed)
    write_text(path, ''.join(kept))

  def _open_events(self) -> None:
    """Starts the events over from the logs, so that none is ever doubled."""
    # tensorboardX would spend seconds importing PyTorch, for one annotation.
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
    for name in _FIELDS:
      self._mirror(name, read(self._folder, name))

  def _mirror(self, name: str, lines: list[dict[str, Any]]) -> None:
    """Plots against examples seen, on which runs of any batch size line up."""
    prefix = 'trace/' if name == 'trace' else ''
    for line in lines if self._events else []:
      for key in line.keys() - {'updates', 'update', 'examples_seen'}:
        scalars = {prefix + key: line[key]}
        if isinstance(line[key], dict):
          scalars = {f'{key}/{layer}': x for layer, x in line[key].items()}
        for tag, x in scalars.items():
          if isinstance(x, int | float):
            self._events.add_scalar(tag, float(x), line['examples_seen'])
