"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Each *update* of the optimizer learns from one *superbatch* of examples, cut
into k *micro-batches*. A *micro-step* takes the gradient of one of those, and
adds it to a running sum, the *accumulator*. One rule gives the update that one
pass over the superbatch would: sum the loss, and so its gradient; sum the count
of examples; divide once.

`scan_update` and `multisteps_update` are two ways to follow it. On a first
reading, pass over `observe`, which records a micro-step for the tables, and
`parallel`, which does nothing on one device. A fork edits this and configs/.
"""

from collections.abc import Callable
from functools import partial
import operator
import os
from typing import Any

from clu import metrics
from flax import nnx
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import optax
from optax import GradientTransformation

from configs import default
from gradaccum import baselines
from gradaccum import parallel
from gradaccum import run as runs
from gradaccum.errors import choose
from gradaccum.mnist import data
from gradaccum.mnist import models


def create_model(
    config: ConfigDict, image_shape: tuple, num_classes: int) -> nnx.Module:
  """Returns any NNX model. `choose` picks the option that a key names."""
  model = choose(config, 'model', cnn=models.CNN, mlp=models.MLP)
  return model(nnx.Rngs(config.seed), config.norm, config.dropout_rate,
               image_shape=image_shape, num_classes=num_classes)


@parallel.shared
def loss_fn(model: nnx.Module, batch: data.Batch) -> tuple:
  """Returns the *scores*: the summed loss, the count, and the metrics' sums."""
  mask, labels = batch['mask'], batch['label']  # Padding has a false mask.
  logits = model(batch['image'] / 255, mask, batch['key'])  # Keys for dropout.
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  accuracy = metrics.Accuracy.from_model_output(
      logits=logits, labels=labels, mask=mask)
  return jnp.sum(losses, where=mask), jnp.sum(mask), accuracy


def micro_step(model: nnx.Module, batch: data.Batch) -> tuple:
  """Returns the gradient of one micro-batch's summed loss, and its scores."""
  # JAX wants plain arrays, so take the model apart: its structure, its weights,
  # and the rest (`...`), which is its *state*, such as BatchNorm's averages.
  graphdef, weights, state = nnx.split(model, nnx.Param, ...)

  def summed_loss(weights: nnx.State) -> tuple:
    copy = nnx.merge(graphdef, weights, state, copy=True)
    scores = loss_fn(copy, batch)
    return scores[0], (scores, nnx.state(copy, nnx.Not(nnx.Param)))

  grads, (scores, new_state) = jax.grad(summed_loss, has_aux=True)(weights)

  # A micro-batch of padding alone may compute 0 / 0. Keep nothing of it.
  _, count, _ = scores
  nnx.update(model, optax.tree.where(count > 0, new_state, state))
  result = grads, scores
  return optax.tree.where(count > 0, result, optax.tree.zeros_like(result))


def cut(superbatch: data.Batch, k: int) -> data.Batch:
  """Reshapes each array from [examples, ...] to [k, examples / k, ...]."""
  return jax.tree.map(lambda x: x.reshape(k, -1, *x.shape[1:]), superbatch)


def divide(accumulator: Any, count: jax.Array, weights: Any) -> Any:
  """Returns the mean gradient, in the types that the weights have."""
  mean = optax.tree.scale(jnp.where(count > 0, 1 / count, 0), accumulator)
  return optax.tree.cast_like(mean, weights)


# To *donate* the model and optimizer lets the new arrays overwrite the old.
@nnx.jit(static_argnames=('k', 'observe'), donate_argnums=(0, 1))
@parallel.per_device
def scan_update(model: nnx.Module, optimizer: nnx.Optimizer,
                superbatch: data.Batch, k: int, observe: Callable) -> tuple:
  """By hand: one compiled call, which loops over the k micro-batches."""
  graphdef, weights, state = nnx.split(model, nnx.Param, ...)

  # `lax.scan` loops, handing on the *carry* and stacking each turn's `row`.
  def turn(carry: tuple, batch: data.Batch) -> tuple:
    state, accumulator = carry
    copy = nnx.merge(graphdef, weights, state, copy=True)
    grads, scores = micro_step(copy, batch)  # Its activations end here.
    accumulator = optax.tree.add(accumulator, grads)
    row = scores, observe(copy, grads, accumulator)
    return (nnx.state(copy, nnx.Not(nnx.Param)), accumulator), row

  zeros = optax.tree.zeros_like(weights, float)  # At least float32, for sums.
  carry, (scores, seen) = jax.lax.scan(turn, (state, zeros), cut(superbatch, k))
  state, accumulator = carry
  nnx.update(model, state)

  accumulator, scores = parallel.sum_over_devices((accumulator, scores))
  _, counts, _ = scores
  optimizer.update(model, divide(accumulator, counts.sum(dtype=float), weights))
  return scores, seen


def with_multisteps(tx: GradientTransformation, k: int) -> Any:
  """Wraps the optimizer `tx`, to sum k gradients and divide before it runs."""

  # Left to itself, MultiSteps divides by k, which is wrong if counts differ.
  # It runs this on every call, but keeps only the k-th result.
  def apply(accumulator: Any, opt_state: Any, params: Any, count: Any) -> Any:
    return tx.update(divide(accumulator, count, params), opt_state, params)

  multi = optax.MultiSteps(
      optax.GradientTransformationExtraArgs(tx.init, apply), k,
      use_grad_mean=False, accumulator_dtype=float)

  # MultiSteps makes zeros by multiplying by 0, which would keep a NaN for good.
  # So select true zeros: as the change until call k, and the accumulator then.
  def update(grads: Any, opt_state: Any, params: Any, count: Any) -> Any:
    grads = optax.tree.cast_like(grads, opt_state.acc_grads)  # The accumulator.
    change, opt_state = multi.update(grads, opt_state, params, count=count)
    applied = opt_state.mini_step == 0  # It wraps around on the k-th call.
    zeros = optax.tree.zeros_like(grads)
    change = optax.tree.where(applied, change, zeros)
    accumulator = optax.tree.where(applied, zeros, opt_state.acc_grads)
    return change, opt_state._replace(acc_grads=accumulator)

  return optax.GradientTransformationExtraArgs(multi.init, update)


@nnx.jit(static_argnames='observe', donate_argnums=(0, 1))
def multisteps_turn(model: nnx.Module, optimizer: nnx.Optimizer,
                    batch: data.Batch, count: Any, observe: Callable) -> tuple:
  grads, scores = micro_step(model, batch)
  count += scores[1]  # The examples so far. It is handed on to `apply`.
  row = scores, observe(model, grads, optimizer.opt_state)
  # Only every k-th call moves a weight, though `optimizer.step` counts all.
  optimizer.update(model, grads, count=count)
  return count, row


def multisteps_update(model: nnx.Module, optimizer: nnx.Optimizer,
                      superbatch: data.Batch, k: int,
                      observe: Callable) -> list:
  """By Optax: k compiled calls, and the optimizer holds the accumulator."""
  batches, count, rows = cut(superbatch, k), jnp.zeros(()), []
  for i in range(k):
    batch = jax.tree.map(operator.itemgetter(i), batches)
    count, row = multisteps_turn(model, optimizer, batch, count, observe)
    rows.append(row)
  return rows


def strategies(tx: GradientTransformation, k: int) -> dict[str, tuple]:
  """The settings of the switch: each is an update, and its optimizer."""
  return {
      'scan': (scan_update, tx),
      'multisteps': (multisteps_update, with_multisteps(tx, k)),
      # To compare with: a loop in Python, and the whole batch at once.
      'loop': (partial(baselines.loop_update, micro_step), tx),
      'none': (partial(baselines.whole_update, micro_step), tx)}


def create_optimizer(config: ConfigDict, updates_per_epoch: int) -> tuple:
  """Returns the optimizer and its schedule, which see one mean per update."""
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


def evaluate(model: nnx.Module, split: data.Split, rows: int) -> dict:
  """Puts the model in eval mode and scores every example, `rows` at a time."""
  model.eval()
  score = jax.jit(loss_fn)
  return runs.means([score(model, x) for x in data.batches(split, rows)])


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str]) -> nnx.Module:
  """Trains, writes the results to `workdir`; returns the model in eval mode."""
  # `run` looks on. It sees to checks, tables, logs, checkpoints and Ctrl-C.
  with runs.begin(config, workdir, default.get_config()) as run:
    config = run.config
    model = create_model(config, run.image_shape, run.num_classes)
    tx, schedule = create_optimizer(config, run.updates_per_epoch)
    k = run.choose_k(model, tx, strategies)  # By default, `accum_steps`.

    options = strategies(run.watched(tx), k)
    update, tx = choose(config, 'accumulation', **options)  # The switch.
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    run.start(model, optimizer, update, loss_fn, schedule)  # Or resumes.

    for epoch in run.epochs():
      for superbatch in epoch:
        observe = run.observer(superbatch)
        run.log(update(model, optimizer, superbatch, k, observe))

      # A micro-batch at a time, or testing would need the memory just saved.
      size = config.batch_size // k
      run.end_epoch(evaluate(nnx.clone(model), run.test_set, size))
  model.eval()
  return model


def load_model(workdir: str | os.PathLike[str]) -> nnx.Module:
  """Returns the model of a run's newest checkpoint, in eval mode."""
  return runs.load_model(workdir, create_model, default.get_config())
