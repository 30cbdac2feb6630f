"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Read this file, then gradaccum/accumulation.py. The rest is plumbing.
"""

import math
import os

from clu import metrics
from flax import nnx
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import optax

from gradaccum import accumulation
from gradaccum import budget
from gradaccum import data
from gradaccum import interrupts
from gradaccum import memory
from gradaccum import models
from gradaccum import parallel
from gradaccum import report
from gradaccum import trace
from gradaccum import validation
from gradaccum.workdir import open_run


def loss_fn(
    model: models.Model, batch: data.Batch
) -> tuple[jax.Array, jax.Array, metrics.Accuracy]:
  """Returns the summed loss, the count of examples, and the accuracy's sums.

  Sums, not means: sums of micro-batches add up to the superbatch's, however
  unevenly it is split. The strategy divides by the count, once per update.
  """
  mask, labels = batch['mask'], batch['label']  # [rows]; padding is masked.
  logits = model(batch['image'] / 255, mask, batch['key'])  # [rows, 10]
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  accuracy = metrics.Accuracy.from_model_output(
      logits=logits, labels=labels, mask=mask)
  return jnp.sum(losses, where=mask), jnp.sum(mask), accuracy


def create_optimizer(
    config: ConfigDict, updates_per_epoch: int
) -> tuple[optax.GradientTransformation, optax.Schedule]:
  """Returns the optimizer and its schedule. Neither knows about k.

  The optimizer sees one mean gradient per update. So the schedule counts
  updates, and clipping and weight decay act once, as for one large batch.
  """
  rate, updates = config.learning_rate, config.num_epochs * updates_per_epoch
  schedule = optax.constant_schedule(rate)
  if config.schedule == 'cosine':
    schedule = optax.warmup_cosine_decay_schedule(
        rate / 10, rate, warmup_steps=updates // 5, decay_steps=updates)

  if config.optimizer == 'adamw':
    tx = optax.adamw(schedule, weight_decay=config.weight_decay)
  else:
    tx = optax.chain(
        optax.add_decayed_weights(config.weight_decay),
        optax.sgd(schedule, config.momentum or None))
  if config.clip_norm:
    tx = optax.chain(optax.clip_by_global_norm(config.clip_norm), tx)
  return tx, schedule


_score = jax.jit(parallel.shared(loss_fn))


def evaluate(
    model: models.Model, split: data.Split, rows: int
) -> dict[str, float]:
  """Puts the model in eval mode and scores every example, `rows` at a time."""
  model.eval()
  scores = [_score(model, batch) for batch in data.batches(split, rows)]
  loss, count, accuracy = jax.tree.map(
      lambda *xs: sum(xs), *jax.device_get(scores))
  return {'loss': float(loss / count), 'accuracy': float(accuracy.compute())}


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str]
) -> nnx.Module:
  """Trains, writes the results to `workdir`; returns the model in eval mode."""
  config = validation.check(config, workdir)
  train_set, test_set = data.load(config.dataset)
  per_epoch = math.ceil(len(train_set) / config.batch_size)
  last = config.num_epochs * per_epoch
  if config.max_updates >= 0:
    last = min(last, config.max_updates)
  tx, schedule = create_optimizer(config, per_epoch)

  # The switch. On one device this comes to `scan(loss_fn, tx, k)`, or another
  # strategy. `Metered` adds a memory gauge; `traced` also records micro-steps.
  strategy = parallel.spread(accumulation.STRATEGIES[config.accumulation])
  k = config.accum_steps = budget.choose_k(config, strategy, loss_fn, tx)
  plain = memory.Metered(strategy, loss_fn, tx, k)
  traced = memory.Metered(strategy, loss_fn, tx, k, trace.observe)

  with (
      interrupts.deferred() as interrupted,
      open_run(workdir, config, train_set, test_set) as run,
      report.Reporter(run, schedule, plain, traced) as reporter,
  ):
    state = run.restore(models.init_state(config, tx))
    n = int(state.updates)
    reporter.start(state)
    while True:  # An epoch at a time; n counts updates.
      for superbatch in data.rest_of_epoch(train_set, config, n):
        if n >= last or interrupted():
          break
        n += 1
        update = traced if trace.is_due(n, config, per_epoch) else plain
        reporter.before_update()
        state, totals, seen = update(state, superbatch)
        reporter.after_update(state, totals, seen)

      model = accumulation.to_model(state)
      reporter.before_test(state)
      # A micro-batch at a time, or testing would need the memory just saved.
      reporter.after_test(evaluate(model, test_set, config.batch_size // k))
      run.save(state)
      if n >= last or interrupted():
        reporter.finish()
        return model
