"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Each *update* of the optimizer learns from one *superbatch* of examples, cut
into k *micro-batches*. A *micro-step* takes the gradient of one of those.

Read this, then gradaccum/gradient.py. A fork edits this file and configs/.
"""

import os

from clu import metrics
from flax import nnx
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import optax

from configs import default
from gradaccum import accumulation
from gradaccum import parallel
from gradaccum import run as runs
from gradaccum.errors import choose
from gradaccum.mnist import data
from gradaccum.mnist import models


def create_model(
    config: ConfigDict, image_shape: tuple, num_classes: int
) -> nnx.Module:
  """Returns any NNX model. The two sizes come from the data."""
  # `choose` returns the option that a config key names.
  model = choose(config, 'model', cnn=models.CNN, mlp=models.MLP)
  return model(
      nnx.Rngs(config.seed), config.norm, config.dropout_rate,
      image_shape=image_shape, num_classes=num_classes)


def loss_fn(
    model: nnx.Module, batch: data.Batch
) -> tuple[jax.Array, jax.Array, metrics.Accuracy]:
  """Returns the summed loss, the count of examples, and the metrics' sums.

  Sums, not means: the sums of the micro-batches add up to the whole batch's,
  however unevenly it is split. They are divided by the count once per update.
  """
  mask, labels = batch['mask'], batch['label']  # Padding has a false mask.
  logits = model(batch['image'] / 255, mask, batch['key'])  # Keys for dropout.
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  accuracy = metrics.Accuracy.from_model_output(
      logits=logits, labels=labels, mask=mask)
  return jnp.sum(losses, where=mask), jnp.sum(mask), accuracy


def create_optimizer(
    config: ConfigDict, updates_per_epoch: int
) -> tuple[optax.GradientTransformation, optax.Schedule]:
  """Returns the optimizer and its schedule. Neither knows of micro-batches.

  The optimizer sees one mean gradient per update. So the schedule counts
  updates, and clipping and weight decay act once, as for one large batch.
  """
  rate, updates = config.learning_rate, config.num_epochs * updates_per_epoch
  schedule = choose(
      config, 'schedule',
      constant=optax.constant_schedule(rate),
      cosine=optax.warmup_cosine_decay_schedule(
          rate / 10, rate, warmup_steps=updates // 5, decay_steps=updates))
  tx = choose(
      config, 'optimizer',
      sgd=optax.chain(
          optax.add_decayed_weights(config.weight_decay),
          optax.sgd(schedule, config.momentum or None)),
      adamw=optax.adamw(schedule, weight_decay=config.weight_decay))
  if config.clip_norm:
    tx = optax.chain(optax.clip_by_global_norm(config.clip_norm), tx)
  return tx, schedule


def evaluate(
    model: nnx.Module, split: data.Split, rows: int
) -> dict[str, float]:
  """Puts the model in eval mode and scores every example, `rows` at a time."""
  model.eval()
  score = jax.jit(parallel.shared(loss_fn))  # Shared among the devices.
  return runs.means([score(model, x) for x in data.batches(split, rows)])


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str]
) -> nnx.Module:
  """Trains, writes the results to `workdir`; returns the model in eval mode."""
  # `run` sees to checks, tables, logs, checkpoints and Ctrl-C.
  with runs.start_run(config, workdir, default.get_config()) as run:
    config = run.config
    tx, schedule = create_optimizer(config, run.updates_per_epoch)
    strategy = accumulation.STRATEGIES[config.accumulation]  # The switch.
    # `update` is `strategy(loss_fn, tx, k=config.accum_steps)`, with logging.
    state, update = run.prepare(create_model, strategy, loss_fn, tx, schedule)

    for epoch in run.epochs():
      for superbatch in epoch:
        state = update(state, superbatch)  # k micro-steps, then the optimizer.

      # A micro-batch at a time, or testing would need the memory just saved.
      model = accumulation.to_model(state)
      size = config.batch_size // config.accum_steps
      run.end_epoch(state, evaluate(model, run.test_set, size))
  return model


def load_model(workdir: str | os.PathLike[str]) -> nnx.Module:
  """Returns the model of a run's newest checkpoint, in eval mode."""
  return runs.load_model(workdir, create_model, default.get_config())
