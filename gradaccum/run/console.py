"""What a run prints. Only the first host does."""

from collections.abc import Mapping
import errno
import os
import sys
import time

import jax
from tqdm import tqdm

from gradaccum import parallel
from gradaccum.measure import memory
from gradaccum.measure import tables
from gradaccum.measure.tables import mib
from gradaccum.measure.tables import prose
from gradaccum.mnist import data

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
  """Prints, above the progress bar if there is one."""
  if parallel.is_first_host():
    try:
      with tqdm.external_write_mode():
        print(text, flush=True)
    except OSError as error:
      # Ctrl-C closes a pipe such as `| tee` before the run has saved. Windows
      # calls a closed pipe EINVAL.
      if error.errno not in (errno.EPIPE, errno.EINVAL):
        raise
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


def describe_run(timetable: data.Timetable, weights: int, calls: int,
                 in_optimizer: bool) -> str:
  """Says how the examples fall into updates, and how an update is made."""
  config, examples = timetable.config, timetable.examples
  size, k, devices = config.batch_size, config.accum_steps, jax.device_count()
  if in_optimizer:
    holder = 'The optimizer holds the sum between them'
  elif calls > 1:
    holder = 'Python holds the sum between them'
  else:
    holder = 'The sum stays inside it' if k > 1 else 'There is no sum to hold'

  lines = [
      f'accumulation={config.accumulation}: {size} examples per update, as '
      f'k = {k} micro-batch{"es" * (k > 1)} of {size // k}.',
      f'An update is {calls} compiled call{"s" * (calls > 1)}. {holder}.',
      f'A model with {weights:,} parameters, on {devices} x '
      f'{jax.devices()[0].device_kind}'
      + f' ({size // k // devices} examples each)' * (devices > 1) + '.',
      data.describe(config.dataset),
      f'{examples:,} training examples: {timetable.per_epoch} updates per '
      f'epoch, the last of {examples % size or size} examples; '
      f'num_epochs={config.num_epochs}.']
  return '\n'.join(lines)


def describe_epoch(line: Mapping[str, float], epochs: int) -> str:
  scores = [
      f'{split} ' + ', '.join(
          f'{name} {value:{".2%" if name == "accuracy" else ".4f"}}'
          for key, value in line.items()
          if (name := key.removeprefix(f'{split}_')) != key
          and isinstance(value, float))
      for split in ('train', 'test')]
  return (f'epoch {line["epoch"]}/{epochs}: {"; ".join(scores)}; '
          f'{line["examples_per_second"]:,.0f} examples/s')


def describe_memory(
    columns: Mapping[str, memory.Parts], traced: memory.Parts | None) -> str:
  """Shows where the bytes go, in a column for each labelled update."""
  sizes = columns.values()
  cells = [["the compiler's estimate", *columns]]
  for name, label in {**tables.PARTS, 'peak': 'peak'}.items():
    if name != 'model_state' or any(size.model_state for size in sizes):
      cells.append([label, *(mib(getattr(size, name)) for size in sizes)])

  note = ('Plan for these peaks: they are of the compiled calls that train. '
          "Temporaries are a call's working memory, such as activations.")
  if any(label.startswith('multisteps') for label in columns):
    note += (' MultiSteps runs the optimizer in every call, and holds the '
             'result beside the old state.')
  if traced:
    note += (' Recording an update for trace.jsonl raises the peak of this run '
             f'to {mib(traced.peak)}; trace_every=0 spares that.')
  return '\n'.join([tables.grid(cells), prose(note), *describe_device_peaks()])


def device_peaks() -> dict[str, int | None]:
  names = 'peak_bytes_in_use', 'peak_bytes_reserved'
  return {name: memory.device_stat(name) for name in names}


def describe_device_peaks() -> list[str]:
  """Gives an accelerator's own figure. A TPU counts temporaries apart."""
  in_use, reserved = device_peaks().values()
  if not in_use:
    return []
  text = f'{mib(in_use)} (peak_bytes_in_use)'
  if reserved:
    text = (f'at most {mib(in_use + reserved)}: {text}, and {mib(reserved)} for'
            ' temporaries (peak_bytes_reserved)')
  return [prose(f'Observed by the device: {text}. That covers all that this '
                'process did, the whole batch included.')]
