"""What a run and `--mode=compare` say about themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from gradaccum.measure import memory
from gradaccum.measure.tables import grid
from gradaccum.measure.tables import mib
from gradaccum.measure.tables import PARTS
from gradaccum.measure.tables import prose
from gradaccum.mnist._plan import Plan

SWEEPS = {
    'batch': 'The batch fixed, k rising',
    'micro_batch': 'The micro-batch fixed, k rising'}


def plan(config: ConfigDict, examples: int, weights: int) -> str:
  """Says how the examples will be cut into updates and micro-batches."""
  size, k, devices = config.batch_size, config.accum_steps, jax.device_count()
  per_epoch = Plan(config, examples).per_epoch
  lines = [
      f'accumulation={config.accumulation}: {size} examples per update, as '
      f'k = {k} micro-batches of {size // k}',
      f'{examples:,} training examples: {per_epoch} updates per epoch, the '
      f'last of {examples % size or size} examples; '
      f'num_epochs={config.num_epochs}',
      f'A model with {weights:,} parameters, on {devices} x '
      f'{jax.devices()[0].device_kind}'
      + f' ({size // k // devices} examples each)' * (devices > 1)]
  if config.norm == 'batch':
    lines.append(prose(
        'BatchNorm takes its statistics from each micro-batch, so the result '
        'depends on k. GroupNorm, LayerNorm and RMSNorm are safe: they look at '
        'one example at a time.'))
  return '\n'.join(lines)


def footprints(
    columns: Mapping[str, memory.Footprint], traced: memory.Footprint | None
) -> str:
  """Shows where the bytes go, in a column for each labelled program."""
  sizes = columns.values()
  rows = [["by XLA's figures", *columns]]
  for name, label in {**PARTS, 'peak': 'peak'}.items():
    if name != 'model_state' or any(size.model_state for size in sizes):
      rows.append([label, *(mib(getattr(size, name)) for size in sizes)])
  note = 'Temporaries are the activations and the gradient being computed.'
  if traced:
    note += f' A traced update peaks at {mib(traced.peak)}.'
  return f'{grid(rows)}\n{prose(note)}'


def epoch(line: Mapping[str, float], epochs: int) -> str:
  scores = [
      f'{split} ' + ', '.join(
          f'{name} {value:{".2%" if name == "accuracy" else ".4f"}}'
          for key, value in line.items()
          if (name := key.removeprefix(f'{split}_')) != key
          and isinstance(value, float))
      for split in ('train', 'test')]
  return (f'epoch {line["epoch"]}/{epochs}: {"; ".join(scores)}; '
          f'{line["examples_per_second"]:,.0f} examples/s')


def sweeps(rows: Sequence[Mapping[str, Any]], stateful: bool = False) -> str:
  """Shows the rows of compare.json, and what follows from them."""
  text = []
  columns = [part for part in PARTS if part != 'model_state']
  for sweep, title in SWEEPS.items():
    cells: list[list[object]] = [[
        'strategy', 'batch', 'k', 'params', 'optimizer', 'accum', 'data',
        'temp', 'peak', 'examples/s', 'weight diff']]
    for row in rows:
      if row['sweep'] == sweep:
        diff, rate = row['max_param_diff'], row['examples_per_second']
        cells.append([
            row['accumulation'], row['batch_size'], row['accum_steps'],
            *(mib(row[part], '') for part in [*columns, 'peak']),
            f'{rate:,.0f}' if row['fits'] else "won't fit",
            'unavailable' if diff is None else f'{diff:.1e}'])
    text += ['', f'{title} (memory in MiB, compiled)', grid(cells)]
  text += ['', prose(
      '"weight diff" is the largest difference from `none`, which takes the '
      'whole batch at once, after one SGD update.')]
  if max(row['max_param_diff'] or 0 for row in rows) > 1e-5:
    text.append(prose(
        'Those differences are more than rounding. ' + (
            'BatchNorm takes its statistics from each micro-batch, and stock '
            'dropout draws its masks for each, so with either the result '
            'depends on k. GroupNorm and LayerNorm do not.' if stateful else
            "A GPU's reduced precision can do that, and so can a loss that is "
            'no sum over examples; gradaccum.watch says which.')))
  if measured := memory.device_stat('peak_bytes_in_use'):
    text.append(f"The device's peak_bytes_in_use, all rows: {mib(measured)}.")
  return '\n'.join([*text, '', prose(_verdict(rows))])


def _verdict(rows: Sequence[Mapping[str, Any]]) -> str:
  whole, *others = [row for row in rows if row['sweep'] == 'batch']
  split = [row for row in others if row['accum_steps'] > 1 and row['peak']]
  if not (split and whole['peak']):
    return 'No verdict: it takes compiled sizes, and a batch that can be split.'
  best = min(split, key=lambda row: (row['peak'], row['accum_steps']))
  saves = best['peak'] < whole['peak']
  text = (
      f'Accumulation {"saves" if saves else "costs"} memory here: at best '
      f'{mib(best["peak"])} ({best["accumulation"]}, k = {best["accum_steps"]})'
      f' against {mib(whole["peak"])} for the whole batch')
  text += '.' if saves else (
      ', as the accumulator outweighs the activations that it spares.')
  if best['fits'] and whole['fits']:
    speed = best['examples_per_second'] / whole['examples_per_second']
    text += f' That row runs at {speed:.2f} times the speed of the whole batch'
    text += '.' if jax.default_backend() != 'cpu' else (
        ' on this CPU; expect no speed-up from it on an accelerator.')
  return text
