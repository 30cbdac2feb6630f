"""Figures as text, at most 100 columns wide."""

from collections.abc import Mapping, Sequence
import textwrap
from typing import Any

import jax
from ml_collections import ConfigDict

from gradaccum import memory
from gradaccum import trace

PARTS = {
    'params': 'parameters', 'model_state': 'model state',
    'optimizer_state': 'optimizer state', 'accumulator': 'accumulator',
    'batch': 'batch', 'temporaries': 'temporaries'}
SWEEPS = {
    'batch': 'The batch fixed, k rising',
    'micro_batch': 'The micro-batch fixed, k rising'}


def mib(size: int | None, unit: str = ' MiB') -> str:
  if size is None:
    return 'unavailable'
  if 0 < size < 0.005 * memory.MIB:
    return f'<0.01{unit}'
  return f'{size / memory.MIB:,.2f}{unit}'


def parts(size: memory.Footprint) -> str:
  return ', '.join(
      f'{label} {mib(getattr(size, name))}' for name, label in PARTS.items()
      if getattr(size, name))


def prose(text: str) -> str:
  return textwrap.fill(text, 100)


def grid(rows: Sequence[Sequence[object]]) -> str:
  """Aligns the rows, of which the first is the header, to the right."""
  cells = [[str(cell) for cell in row] for row in rows]
  widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
  return '\n'.join(
      '  '.join(map(str.rjust, row, widths)).rstrip() for row in cells)


def plan(config: ConfigDict, examples: int, weights: int) -> str:
  """Says how the examples will be cut into updates and micro-batches."""
  size, k, devices = config.batch_size, config.accum_steps, jax.device_count()
  full, rest = divmod(examples, size)
  lines = [
      f'accumulation={config.accumulation}: {size} examples per update, as '
      f'k = {k} x {size // k} rows per forward pass',
      f'{examples:,} training examples: {full + bool(rest)} updates per epoch, '
      f'the last of {rest or size} examples; num_epochs={config.num_epochs}',
      f'{config.model} with {weights:,} parameters, on {devices} x '
      f'{jax.devices()[0].device_kind}'
      + f' ({size // k // devices} rows each)' * (devices > 1)]
  if config.norm == 'batch':
    lines.append(prose(
        'BatchNorm takes its statistics from each micro-batch, so the result '
        'depends on k. GroupNorm, LayerNorm and RMSNorm are safe: they look at '
        'one example at a time.'))
  return '\n'.join(lines)


def micro_steps(rows: Sequence[trace.Row], config: ConfigDict) -> str:
  """Shows one traced update: first its gradients, then its memory."""
  k, last = len(rows), rows[-1]
  examples = sum(row['examples'] for row in rows)
  split = f'{k} x {config.batch_size // k}'
  if examples < config.batch_size:
    split += f' with {config.batch_size - examples} rows of padding'
  counters = [name for name in ('mini_step', 'gradient_step') if name in last]
  gradients: list[list[object]] = [[
      'micro', 'rows', 'loss', '|grad|', '|mean so far|', 'its grad',
      'its mean', 'its value', 'memory', 'optimizer']]
  sizes: list[list[object]] = [[
      'micro', 'resident', 'of it accumulator', 'temporaries', 'sampled',
      *counters]]
  for row in rows:
    micro = f'{row["micro_step"]}/{k}'
    resident, temporary = row['resident_bytes'], row['temporary_bytes']
    share = row['accumulator_bytes'] / resident
    gradients.append([
        micro, row['examples'],
        *(_number(row[x], '.4f') for x in ('loss', 'grad_norm', 'accum_norm')),
        *(_number(row[f'watched_{x}'], '+.6f')
          for x in ('grad', 'mean', 'value')),
        mib(None if temporary is None else resident + temporary),
        'applied' if row['applied'] else 'waits'])
    sizes.append([
        micro, mib(resident), f'{mib(row["accumulator_bytes"])} ({share:.0%})',
        mib(temporary), mib(row['sampled_bytes']), *map(row.get, counters)])

  rule = f'The update used learning rate {last["learning_rate"]:.4g}'
  extras = config.clip_norm or config.weight_decay
  if config.optimizer == 'sgd' and not extras:
    if last['update'] == 1 or not config.momentum:
      rule = f'The weight moves by -{last["learning_rate"]:.4g} x its mean'
    else:
      rule += ' and momentum'
  source = (
      "the device's bytes in use" if memory.device_stat('bytes_in_use')
      else 'live arrays')
  when = ', which only show between calls' if (
      rows[0]['sampled_bytes'] is None) else ''
  return '\n'.join([
      f'update {last["update"]}: {examples} examples as {split}; watching one '
      f'weight, {trace.WATCHED}',
      grid(gradients),
      prose(f'"its mean" averages "its grad" over the rows so far. {rule}.'),
      '',
      grid(sizes),
      prose('Staying flat is the point: each micro-step reuses the memory of '
            'the one before.'),
      f'Sizes are compiled, except "sampled": {source}{when}.'])


def footprints(
    columns: Mapping[str, memory.Footprint], traced: memory.Footprint | None
) -> str:
  """Shows a run beside the whole batch at once and beside one micro-batch."""
  ours, whole, one = sizes = columns.values()
  rows = [['memory, compiled', *columns]]
  for name, label in {**PARTS, 'peak': 'peak'}.items():
    if name != 'model_state' or ours.model_state:
      rows.append([label, *(mib(getattr(size, name)) for size in sizes)])
  notes = []
  if ours.accumulator and ours.peak and whole.peak and one.peak:
    saved = whole.peak - ours.peak
    verb = 'saves' if saved >= 0 else 'loses'
    cost = (
        f'{mib(ours.peak - one.peak)} over one micro-batch'
        if ours.peak > one.peak else
        'nothing over one micro-batch, which happens to need more temporaries')
    notes.append(
        f'Accumulating {verb} {mib(abs(saved))} against the whole batch, and '
        f'costs {cost}.')
  if traced:
    notes.append(f'A traced update peaks at {mib(traced.peak)}.')
  return '\n'.join([grid(rows), *map(prose, notes)])


def epoch(line: Mapping[str, float], epochs: int) -> str:
  return (
      f'epoch {line["epoch"]}/{epochs}: train loss {line["train_loss"]:.4f}, '
      f'accuracy {line["train_accuracy"]:.2%}; test loss '
      f'{line["test_loss"]:.4f}, accuracy {line["test_accuracy"]:.2%}; '
      f'{line["examples_per_second"]:,.0f} examples/s')


def noise_scale(value: float | None) -> str:
  if value is None:
    return ('Gradient noise scale: unavailable. It needs k > 1 and enough '
            'traced updates.')
  return (f'Gradient noise scale: about {value:,.0f} examples. Roughly, '
          'batches beyond that size gain little.')


def sweeps(rows: Sequence[Mapping[str, Any]]) -> str:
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


def _number(value: float | None, spec: str) -> str:
  if value is None:
    return '-'
  return format(value, spec if abs(value) < 10 else '.3g')
