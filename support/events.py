"""Writes the logs' numbers for TensorBoard, if tensorboardX is installed."""

import importlib.util
from pathlib import Path
import time

from support import files, trees

_SUFFIX = '.gradaccum'
FILE_PATTERN = f'events.out.tfevents.*{_SUFFIX}'


def is_available() -> bool:
  return importlib.util.find_spec('tensorboardX') is not None


class Writer:
  """A new file of events. It replaces our earlier ones in the workdir."""

  def __init__(self, workdir: Path) -> None:
    # The usual `SummaryWriter` has a thread, whose death on a full disk would
    # hang the run. This one writes by itself.
    from tensorboardX.event_file_writer import EventsWriter

    for earlier_file in workdir.glob(FILE_PATTERN):
      earlier_file.unlink()
    self._writer = EventsWriter(str(workdir.absolute() / 'events'), _SUFFIX)

  def add(self, prefix: str, fields: dict[str, files.Json]) -> None:
    """Writes each number in a log's line, against the examples seen."""
    from tensorboardX.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=int(fields['examples_seen']))
    for name, value in trees.by_name(fields).items():
      if not isinstance(value, str):
        event.summary.value.add(tag=prefix + name, simple_value=value)
    self._writer.write_event(event)

  def flush(self) -> None:
    self._writer.flush()

  def close(self) -> None:
    self._writer.close()
