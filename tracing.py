"""What is recorded of each micro-step, and the two tables that show it."""

from collections.abc import Callable
import copy
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

import input_pipeline
from support import checkpoints, named, nbytes, plots, say, write
from support.runs import Run, show
from support.sizes import Sizes

HEADING = """
update {update}, at rate {learning_rate:.3g}. Gradients of one weight, {name}:
                                                            MiB   after    after
micro-step count loss sum gradient accumulator    weight before forward backward
"""
ROW = (
  '{micro_step:10} {examples:5g} {loss_sum:8.3f} {watched_grad_sum:+8.4f} '
  '{watched_accumulator:+11.4f} {watched_value:+9.6f}'
)
MEAN = '{:11} {:4g} {:8.4f} {:+20.6f}'
CAUSES = {
  nnx.BatchStat: 'BatchNorm, which sees one micro-batch at a time',
  nnx.RngCount: 'dropout, whose masks depend on the split',
}
OTHER_CAUSES = 'a mistake, 16-bit sums, or a loss that is no sum over examples'
KEEP = optax.trace(decay=0)  # An optimizer that stores the gradient it gets.


def watched(tree: Any) -> tuple[str, jax.Array]:
  """Picks one number of the smallest array, for the table to follow."""
  _, name, x = min((x.size, name, x) for name, x in named(tree).items())
  return f'{name}[{min(3, x.size - 1)}]', x.ravel()[:4][-1].astype(float)


def observe(model: Any, grads: Any, accumulator: Any, count: Any = 1) -> dict:
  """Runs inside the compiled update, so it sees the gradients that train."""
  if isinstance(accumulator, optax.MultiStepsState):
    held = named(accumulator.acc_grads)  # The earlier gradients, over `count`.
    accumulator = optax.tree.add_scale(named(grads), count, held)
  return {
    'watched_value': watched(nnx.state(model, nnx.Param))[1],
    'watched_grad_sum': watched(grads)[1],
    'watched_accumulator': watched(accumulator)[1],
    'grad_norm': optax.tree.norm(optax.tree.cast(grads, float)),
    'accum_norm': optax.tree.norm(accumulator),
  }


def passes(score: Callable, model: nnx.Module, batch: Any, held: int) -> tuple:
  """Runs each pass by itself, since a compiled update hides its activations."""
  graphdef, weights, state = nnx.split(model, nnx.Param, ...)
  others = jax.live_arrays()  # While we hold these, none of them is freed.
  base, row = nbytes(others) - held, {'bytes_before': held}
  loss, backward, record = jax.vjp(
    lambda x: jax.jit(score)(nnx.merge(graphdef, x, state, copy=True), batch),
    weights,
    has_aux=True,
  )
  row['bytes_after_forward'] = nbytes(jax.live_arrays()) - base
  [grads], backward = backward((1 / record['count']).astype(loss.dtype)), None
  row['bytes_after_backward'] = nbytes(jax.live_arrays()) - base
  return row, float(loss / record['count']), jax.device_get(grads)


def compare(
  score: Callable,
  model: nnx.Module,
  update: Callable,
  keep: Any,
  batches: Any,
  held: int,
) -> dict:
  """Updates a copy of the model. Compares its gradient with a single pass's."""
  twin, superbatch = copy.deepcopy(model), jax.tree.map(np.concatenate, batches)
  keeper = nnx.Optimizer(twin, keep, wrt=nnx.Param)
  with jax.default_matmul_precision('highest'):  # A GPU's default is coarse.
    update(twin, keeper, batches)
    whole, loss, grads = passes(score, model, superbatch, held)
  kept, due = (
    np.concatenate(jax.tree.leaves(x), axis=None, dtype=float)
    for x in (checkpoints.parts(twin, keeper)['opt_state'], grads)
  )
  error, norm = np.linalg.norm(kept - due), np.linalg.norm(due)
  whole.update(loss=loss, grad_norm=norm, watched_grad=watched(grads)[1])
  return {'whole_batch': whole, 'difference': error / norm}


def replay(run: Run, sizes: Sizes, score: Callable, batches: Any) -> list[dict]:
  """Measures the first epoch's first and last update, before they are made."""
  model, name, k = run.model, run.config.accumulation, run.config.accum_steps
  rows, held = [{}] * k, sum(sizes.held.values()) + nbytes(batches)
  if run.config.trace_every and run.updates + 1 in (1, run.per_epoch):
    try:
      sizes.require_room(name, k)
      rows = [
        passes(score, model, x, held + sizes.accumulator * (k > 1))[0]
        for x in input_pipeline.unstack(batches)
      ]
      if k > 1:
        sizes.require_room('none', 1)
        update, keep = sizes.strategies(KEEP, k)[name]
        rows[-1] |= compare(score, model, update, keep, batches, held)
    except (MemoryError, RuntimeError, ValueError) as error:  # Out of memory.
      say(f'Skipped the {"whole batch" if rows[0] else "replay"}: {error}')
  blank = dict.fromkeys(plots.BYTES) | {'peak_bytes': sizes.of(name, k)['peak']}
  return [blank | row for row in rows]


def log(run: Run, records: dict, replayed: list, schedule: Callable) -> None:
  """Writes a traced update to trace.jsonl, and prints the replayed ones."""
  every, printed = run.config.trace_every, run.updates in (1, run.per_epoch)
  if not (every and (printed or (run.updates - 1) % every == 0)):
    return
  records = jax.device_get({x: records[x] for x in records if x != 'metrics'})
  rows, counts = [], records.pop('count').tolist()
  size = run.config.batch_size // len(counts)
  epoch, done = divmod(run.updates - 1, run.per_epoch)
  for i, count in enumerate(counts):
    row = jax.tree.map(lambda x, i=i: x[i], records) | replayed[i]
    own, so_far = count or np.nan, sum(counts[: i + 1]) or np.nan
    seen = min((done * len(counts) + i + 1) * size, run.examples)
    rows.append(
      row
      | {
        'update': run.updates,
        'micro_step': i + 1,
        'applied': False,
        'rows': size,
        'examples': count,
        'loss_sum': row['loss'],
        'examples_seen': epoch * run.examples + seen,
        'loss': row['loss'] / own,
        'grad_norm': row['grad_norm'] / own,
        'accum_norm': row['accum_norm'] / so_far,
        'watched_grad': row['watched_grad_sum'] / own,
        'watched_mean': row['watched_accumulator'] / so_far,
      }
    )
  name, value = watched(nnx.state(run.model, nnx.Param))
  rows[-1].update(
    applied=True,
    watched_value=value,
    learning_rate=jax.jit(schedule)(run.updates - 1),
  )
  for row in rows:
    run.logs.add('trace', row)
  if printed:
    table(rows, name, run.model)


def table(rows: list[dict], name: str, model: nnx.Module) -> None:
  def memory(row: dict) -> str:
    return ' '.join(f'{row[x] / 2**20:7.2f}' for x in plots.BYTES if row[x])

  last, count = rows[-1], sum(row['examples'] for row in rows) or np.nan
  say(
    HEADING.format(name=name, **last)
    + '\n'.join(ROW.format(**row) + memory(row) for row in rows)
  )
  loss = sum(row['loss_sum'] for row in rows) / count
  say(MEAN.format('sum / count', count, loss, last['watched_mean']))
  if whole := last.get('whole_batch'):
    say(
      MEAN.format('whole batch', count, whole['loss'], whole['watched_grad'])
      + ' ' * 10
      + memory(whole)
    )
    say(
      "Over all weights, the optimizer's gradient and the whole batch's "
      f'differ by {last["difference"]:.2g} of the norm.'
    )
    if not last['difference'] < 1e-4:  # Rounding in float32 gives about 1e-6.
      seen = [CAUSES[x] for x in CAUSES if optax.tree.norm(nnx.state(model, x))]
      say(f'What could explain that: {"; ".join(seen) or OTHER_CAUSES}.')
  for x in ('mini_step', 'gradient_step') if 'mini_step' in last else ():
    say(f"MultiSteps' {x}: {[int(row[x]) for row in rows]}")
  say(
    "The MiB are arrays alive between passes. They leave out a pass's working"
    ' memory.\n'
    if memory(last)
    else ''
  )


def finish(run: Run, sizes: Sizes) -> None:
  """Prints the closing table, and writes memory.json and the pictures."""
  own, k = run.config.accumulation, run.config.accum_steps
  columns = {
    f'{name}, {k} x {run.config.batch_size // k}': sizes.of(name, k)
    for name in ('scan', 'multisteps', own)
    if name != 'none'
  }
  columns['whole batch'] = whole = sizes.of('none', 1)
  say("\nXLA's estimate, MiB" + ''.join(f'{label:>21}' for label in columns))
  for part in list(whole)[:-1]:
    cells = (f'{column[part] / 2**20:21.2f}' for column in columns.values())
    say(f'{part:>19}' + ''.join(cells))
  say(
    f'These peaks, for this {jax.default_backend().upper()}, include working '
    'memory. They leave out the data set and JAX itself.'
  )
  seen = jax.local_devices()[0].memory_stats() or {}
  peaks = {x: seen.get(x) for x in ('peak_bytes_in_use', 'peak_bytes_reserved')}
  for name in filter(seen.get, peaks):
    say(f"The device's {name}, replays included: {seen[name] / 2**20:.2f} MiB")
  write(
    run.path / 'memory.json', sizes.of(own, k) | peaks | {'whole_batch': whole}
  )
  plots.curves([run.path]).savefig(run.path / 'curves.png')
  plots.update(run.path).savefig(run.path / 'trace.png')
  say(f'\nSaved update {run.updates} in {run.path}\nTest {show(run.test)}')
