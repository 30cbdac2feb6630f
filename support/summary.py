"""A run's first line, and all that it prints and draws at its end."""

from pathlib import Path

import jax
from ml_collections import ConfigDict

from support import console, files, memory, plots, scores, sizes, tables
from support.types import Scores


def opening(config: ConfigDict, k: int, step: int) -> str:
  return (
    f'{config.accumulation}: {config.batch_size} examples per update, in '
    f'k = {k} micro-batches, on {devices()}. Updates so far: {step}.'
  )


def devices() -> str:
  return f'{jax.device_count()} x {jax.devices()[0].device_kind}'


def finish(
  workdir: Path,
  config: ConfigDict,
  k: int,
  estimator: sizes.Estimator,
  step: int,
  test_scores: Scores,
) -> None:
  """Prints the closing table, and writes memory.json and the pictures."""
  # Read this first: compiling the table's other columns can raise the peaks.
  statistics = memory.device_statistics()

  columns = {}
  for accumulation in 'scan', 'multisteps', config.accumulation:
    if accumulation != 'none':
      label = f'{accumulation}, {k} x {config.batch_size // k}'
      columns[label] = estimator.sizes(accumulation, k)
  columns['whole batch'] = estimator.sizes('none', k=1)
  console.say(tables.peaks(columns))

  figures: dict[str, object] = dict(estimator.sizes(config.accumulation, k))
  for name in 'peak_bytes_in_use', 'peak_bytes_reserved':
    peak = statistics.get(name)
    figures[name] = peak
    if peak:
      console.say(
        f"The device's {name}, replays included: {tables.mib(peak)} MiB"
      )
  figures['whole_batch'] = columns['whole batch']
  files.write_json(workdir / 'memory.json', figures)

  plots.first_update(workdir).savefig(workdir / 'trace.png')
  plots.curves([workdir]).savefig(workdir / 'curves.png')

  console.say(f'\nSaved update {step} in {workdir}')
  if config.trace_every:
    console.say(f'The first update, as a picture: {workdir / "trace.png"}')
  console.say(f'The learning curves: {workdir / "curves.png"}')
  console.say(f'Test {scores.to_text(test_scores)}')
