"""The two logs, which have a JSON object on each line.

Users may add lines of their own, and none of those is ever lost.
"""

from collections.abc import Mapping
import json
from pathlib import Path
from typing import NamedTuple, Self

from support import console, events, files, scores
from support.timeline import Timeline
from support.trace_rows import TraceRow
from support.types import Scores

Fields = dict[str, files.Json]


class Log(NamedTuple):
  file_name: str
  step_field: str  # The field that says which update a line belongs to.
  tensorboard_prefix: str


METRICS = Log('metrics.jsonl', 'updates', '')  # A line for each epoch.
TRACE = Log('trace.jsonl', 'update', 'trace/')  # One for each micro-step.


class Logs:
  """Writes both logs, and the same figures for TensorBoard."""

  def __init__(self, workdir: Path) -> None:
    self._workdir = workdir
    self._events: events.Writer | None = None

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    if self._events:
      self._events.close()

  def start(self, step: int) -> None:
    """Readies the logs to go on after this update."""
    if events.is_available():
      self._events = events.Writer(self._workdir)
    for log in METRICS, TRACE:
      _rewind(self._workdir, log, step)
      for fields in read(self._workdir, log):
        self._add_event(log, fields)

  def add_trace(self, rows: list[TraceRow]) -> None:
    for row in rows:
      self._add(TRACE, row)

  def add_epoch(
    self,
    step: int,
    timeline: Timeline,
    tally: scores.Tally,
    test_scores: Scores,
  ) -> None:
    """Logs and prints the scores of an epoch that ends with this update."""
    epoch = step // timeline.updates_per_epoch
    train_scores = tally.means()
    fields: Fields = {
      'epoch': epoch,
      'updates': step,
      'examples': int(tally.sums['count']),
      'examples_seen': epoch * timeline.examples_per_epoch,
      'examples_per_second': timeline.batch_size / tally.seconds_per_update(),
    }
    for name, value in train_scores.items():
      fields[f'train_{name}'] = value
    for name, value in test_scores.items():
      fields[f'test_{name}'] = value

    self._add(METRICS, fields)
    if self._events:
      self._events.flush()
    console.say(
      f'epoch {epoch}: train {scores.to_text(train_scores)}; '
      f'test {scores.to_text(test_scores)}'
    )

  def _add(self, log: Log, fields: Mapping[str, object]) -> None:
    line = files.to_json(fields).encode() + b'\n'
    _append(self._workdir / log.file_name, line)
    self._add_event(log, json.loads(line))

  def _add_event(self, log: Log, fields: Fields) -> None:
    if self._events:
      self._events.add(log.tensorboard_prefix, fields)


def read(workdir: Path, log: Log) -> list[Fields]:
  """Returns the fields of each line that a run wrote."""
  parsed = [_parse(line, log) for line in _lines(workdir / log.file_name)]
  return [fields for fields in parsed if fields is not None]


def _rewind(workdir: Path, log: Log, step: int) -> None:
  """Moves aside the lines of later updates, which the run will make again."""
  kept = []
  for line in _lines(workdir / log.file_name):
    fields = _parse(line, log)
    is_later = fields is not None and fields[log.step_field] > step
    is_unfinished = not line.endswith(b'\n')
    was_cut_by_a_kill = (
      fields is None and is_unfinished and line.startswith(b'{')
    )

    if is_unfinished:
      line += b'\n'
    if is_later or was_cut_by_a_kill:
      _append(workdir / 'rewound.txt', line)
    else:
      kept.append(line)
  files.write(workdir / log.file_name, b''.join(kept))


def _parse(line: bytes, log: Log) -> Fields | None:
  """Returns None for a line that a run can't have written."""
  try:
    fields = json.loads(line)
  except ValueError:
    return None
  if not isinstance(fields, dict):
    return None
  if log.step_field not in fields or 'examples_seen' not in fields:
    return None
  return fields


def _lines(file: Path) -> list[bytes]:
  if not file.exists():
    return []
  return file.read_bytes().splitlines(keepends=True)


def _append(file: Path, line: bytes) -> None:
  with file.open('ab') as stream:
    stream.write(line)
