"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Each *update* of the optimizer learns from one whole batch, the *superbatch*. To
save memory, that is cut into k *micro-batches*. A *micro-step* takes the
gradient of one of those, and adds it to a running sum, the *accumulator*. One
rule gives the update that one pass over the superbatch would: sum the loss, and
so its gradient; sum the count of examples; divide once.

`scan_update` and `multisteps_update` are two ways to follow it. On a first
reading, skip `observe`, which records a micro-step for the printed table;
`parallel`, which does nothing on one device; and `edge_cases`.
"""

from collections.abc import Callable
from functools import partial
import operator
import os
from typing import Any, NamedTuple

from clu import metrics
from flax import nnx
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import optax
from optax import GradientTransformation

from configs import default
from gradaccum import baselines
from gradaccum import edge_cases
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
  """Returns the *summed* loss, the count of examples, and the metrics."""
  # An epoch's last batch is padded to the usual size. Padding has a false mask.
  mask, labels = batch['mask'], batch['label']
  logits = model(batch['image'] / 255, mask, batch['key'])  # Keys for dropout.
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  accuracy = metrics.Accuracy.from_model_output(
      logits=logits, labels=labels, mask=mask)
  return jnp.sum(losses, where=mask), jnp.sum(mask), accuracy


class Scores(NamedTuple):
  """The three results of `loss_fn`, by name."""

  loss: jax.Array
  count: jax.Array
  metrics: Any


@edge_cases.guard_micro_step
def micro_step(model: nnx.Module, batch: data.Batch) -> tuple:
  """Returns the gradient of one micro-batch's summed loss, and its scores."""

  def summed_loss(model: nnx.Module) -> tuple:
    scores = Scores(*loss_fn(model, batch))
    return scores.loss, scores

  # `has_aux` passes the scores through. `allow_int` lets the model hold integer
  # counters, as dropout does. Of the gradients, we keep only the weights'.
  grads, scores = nnx.grad(summed_loss, has_aux=True, allow_int=True)(model)
  return nnx.state(grads, nnx.Param), scores


# A *static* argument is fixed when the call compiles. To *donate* the model and
# the optimizer lets their new arrays overwrite the old.
@nnx.jit(static_argnames=('k', 'observe'), donate_argnums=(0, 1))
@parallel.per_device
def scan_update(model: nnx.Module, optimizer: nnx.Optimizer,
                superbatch: data.Batch, k: int, observe: Callable) -> tuple:
  """The first way: one compiled call, which loops over the k micro-batches."""
  # A compiled loop can't change an object made outside it. So split the model
  # into its structure, its weights, and the rest (`...`), such as BatchNorm's
  # averages. That *state* changes in each micro-step; the weights don't.
  graphdef, weights, state = nnx.split(model, nnx.Param, ...)

  def turn(carry: tuple, batch: data.Batch) -> tuple:
    accumulator, state = carry
    copy = nnx.merge(graphdef, weights, state, copy=True)  # Free to change.
    grads, scores = micro_step(copy, batch)  # Its memory is freed on return.
    accumulator = optax.tree.add(accumulator, grads)  # Sum.
    carry = accumulator, nnx.state(copy, nnx.Not(nnx.Param))
    return carry, (scores, observe(copy, grads, accumulator))

  # `lax.scan` runs `carry, output = turn(carry, batch)` for each micro-batch,
  # so the *carry* is what one turn hands to the next. It returns the last
  # carry, and the k outputs stacked into arrays.
  batches = cut(superbatch, k)
  zeros = optax.tree.zeros_like(weights, float)  # In JAX, that is float32.
  carry, (scores, observed) = jax.lax.scan(turn, (zeros, state), batches)
  accumulator, state = carry
  nnx.update(model, state)
  edge_cases.keep_written_weights(loss_fn, model, batches)

  accumulator, scores = parallel.sum_over_devices((accumulator, scores))
  count = scores.count.sum(dtype=float)  # Count.
  optimizer.update(model, divide(accumulator, count, weights))  # Divide.
  return scores, observed


def with_multisteps(tx: GradientTransformation, k: int) -> Any:
  """Wraps the optimizer `tx`, so that it sums k gradients for each update."""

  # By default MultiSteps divides by k, which is wrong if the counts differ.
  # So have it only sum, and put a division by the count in front of `tx`.
  def by_count(accumulator: Any, empty: Any, weights: Any, count: Any) -> tuple:
    return divide(accumulator, count, weights), empty

  # In Optax, each link of a `chain` is an (init, update) pair that transforms
  # the gradient. This one has no state. `ExtraArgs` lets `count=` reach it.
  mean = optax.GradientTransformationExtraArgs(optax.init_empty_state, by_count)
  return optax.MultiSteps(
      optax.chain(mean, tx), k, use_grad_mean=False, accumulator_dtype=float)


def multisteps_update(model: nnx.Module, optimizer: nnx.Optimizer,
                      superbatch: data.Batch, k: int,
                      observe: Callable) -> tuple:
  """The second way: k compiled calls. The optimizer holds the accumulator."""
  batches, count, outputs = cut(superbatch, k), jnp.zeros(()), []
  for i in range(k):
    batch = jax.tree.map(operator.itemgetter(i), batches)  # x[i] of each x.
    count, output = multisteps_turn(model, optimizer, batch, count, observe)
    outputs.append(output)
  return jax.tree.map(lambda *xs: jnp.stack(xs), *outputs)  # As a scan does.


@nnx.jit(static_argnames='observe', donate_argnums=(0, 1))
@edge_cases.guard_multisteps
def multisteps_turn(model: nnx.Module, optimizer: nnx.Optimizer,
                    batch: data.Batch, count: Any, observe: Callable) -> tuple:
  """An ordinary training step, but only every k-th call moves the weights.

  MultiSteps runs `tx` on the sum in every call. Until call k it throws the
  result away. On call k it applies the result, and zeroes the sum.
  """
  grads, scores = micro_step(model, batch)
  observed = observe(model, grads, optimizer.opt_state)
  count += scores.count  # Count. `with_multisteps` divides by it.
  optimizer.update(model, grads, count=count)  # Sum, and on call k, divide.
  return count, (scores, observed)


def cut(superbatch: data.Batch, k: int) -> data.Batch:
  """Reshapes each array from [examples, ...] to [k, examples / k, ...]."""
  return jax.tree.map(lambda x: x.reshape(k, -1, *x.shape[1:]), superbatch)


def divide(accumulator: Any, count: jax.Array, weights: Any) -> Any:
  """Returns the mean gradient. The sum is float32; the weights may not be."""
  mean = optax.tree.scale(jnp.where(count > 0, 1 / count, 0), accumulator)
  return optax.tree.cast_like(mean, weights)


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


def evaluate(model: nnx.Module, split: data.Split, size: int) -> dict:
  """Puts the model in eval mode and scores every example, `size` at a time."""
  model.eval()
  score = jax.jit(loss_fn)
  return runs.means([score(model, x) for x in data.batches(split, size)])


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str]) -> nnx.Module:
  """Trains, writes the results to `workdir`; returns the model in eval mode."""
  # `run` validates, prints, logs and saves. It does not train.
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
