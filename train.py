"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Each *update* of the optimizer learns from one large batch, the *superbatch*. To
save memory, that is cut into k *micro-batches*. A *micro-step* takes the
gradient of one of those, and adds it to a running sum, the *accumulator*. One
rule gives the update that a single pass over the superbatch would: sum the
loss, sum the count of examples, divide once.

`scan_update` and `multisteps_update` are the two usual ways to follow it.
"""

import math
from typing import Any

from clu import metrics
from flax import nnx
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import optax

import input_pipeline
from input_pipeline import Batch
import models
from support import checkpoints, runs, settings, sizes, workdirs
from support.settings import choose
import tracing


def create_model(
  config: ConfigDict, image_shape: tuple = (28, 28, 1), num_classes: int = 10
) -> nnx.Module:
  """Returns an NNX model. `choose` picks the option that the config names."""
  model = choose(config, 'model', cnn=models.CNN, mlp=models.MLP)
  return model(
    nnx.Rngs(config.seed),
    config.norm,
    config.dropout_rate,
    image_shape=image_shape,
    num_classes=num_classes,
  )


def loss_fn(model: nnx.Module, batch: Batch) -> tuple:
  """Returns the *summed* loss, the count of examples, and the metrics."""
  # An epoch's last batch is padded to the usual size. The mask is false there,
  # so that the loss and BatchNorm skip it. `key` seeds each example's dropout.
  mask, labels = batch['mask'], batch['label']
  logits = model(batch['image'] / 255, mask, batch['key'])
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  assert losses.shape == mask.shape  # Or they would broadcast, in silence.
  accuracy = metrics.Accuracy.from_model_output(
    logits=logits, labels=labels, mask=mask
  )
  return losses.sum(where=mask), mask.sum(), accuracy


def score(model: nnx.Module, batch: Batch) -> tuple:
  """Runs `loss_fn` on all devices. Returns the loss, and a *record* to log."""
  loss, count, others = loss_fn(model, input_pipeline.over_devices(batch))
  return loss, {'loss': loss, 'count': count, 'metrics': others}


def micro_step(model: nnx.Module, batch: Batch) -> tuple:
  """Returns the gradient of one micro-batch's summed loss, and its record."""
  # `has_aux` passes the record through. `allow_int` tolerates integer state.
  grads, record = nnx.grad(score, has_aux=True, allow_int=True)(model, batch)
  # Add any number to the record, and it appears in trace.jsonl. For example:
  # record['largest'] = optax.tree.norm(grads, ord='inf')
  return nnx.state(grads, nnx.Param), record  # A `Param` is a weight.


# *Donating* the model and the optimizer lets new arrays overwrite the old.
@nnx.jit(donate_argnums=(0, 1))
def scan_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> dict:
  """The first way: one compiled call loops over the k micro-batches."""
  # A compiled loop can't change an object made outside it. So split the model
  # into its structure, its weights, and the rest (`...`). That rest, `state`,
  # is what the forward pass changes, such as BatchNorm's averages.
  graphdef, weights, state = nnx.split(model, nnx.Param, ...)

  # `lax.scan` runs `carry, record = turn(carry, batch)` for each micro-batch.
  # It returns the last carry, and the k records stacked into arrays.
  def turn(carry: tuple, batch: Batch) -> tuple:
    accumulator, state = carry
    copy = nnx.merge(graphdef, weights, state, copy=True)  # Copies no array.
    grads, record = micro_step(copy, batch)  # Its activations end here.
    accumulator = optax.tree.add(accumulator, grads)  # Sum.
    record |= tracing.observe(copy, grads, accumulator)  # Only for the log.
    return (accumulator, nnx.state(copy, nnx.Not(nnx.Param))), record

  zeros = optax.tree.zeros_like(weights, float)  # JAX's `float` is float32.
  carry, records = jax.lax.scan(turn, (zeros, state), micro_batches)
  accumulator, state = carry
  nnx.update(model, state)
  count = records['count'].sum(dtype=float)  # Count.
  optimizer.update(model, divide(accumulator, count, weights))  # Divide.
  return records


def multisteps_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> dict:
  """The second way: k compiled calls. `optax.MultiSteps` holds the sum."""
  count = micro_batches['mask'].sum(dtype=float)  # Count, as `loss_fn` does.
  return stack(
    [
      multisteps_turn(model, optimizer, batch, count)
      for batch in input_pipeline.unstack(micro_batches)
    ]
  )


@nnx.jit(donate_argnums=(0, 1))
def multisteps_turn(
  model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch, count: jax.Array
) -> dict:
  """An ordinary training step, but only every k-th call moves the weights."""
  grads, record = micro_step(model, batch)
  held = optimizer.opt_state  # MultiSteps' sum and counters: a live view.
  record |= tracing.observe(model, grads, held, count)
  # MultiSteps runs the optimizer as soon as it has the sum, so we divide first:
  # a / count + b / count is (a + b) / count.
  optimizer.update(model, divide(grads, count, like=grads))  # Divide, and sum.
  return record | {
    'divisor': count,
    'mini_step': held.mini_step[...],
    'gradient_step': held.gradient_step[...],
  }


def loop_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> dict:
  """To compare with: a loop in Python, as people write it in PyTorch."""
  accumulator = optax.tree.zeros_like(nnx.state(model, nnx.Param), float)
  records = []
  for batch in input_pipeline.unstack(micro_batches):
    accumulator, record = loop_turn(model, accumulator, batch)
    records.append(record)
  loop_end(model, optimizer, accumulator, [x['count'] for x in records])
  return stack(records)


@nnx.jit(donate_argnums=(0, 1))
def loop_turn(model: nnx.Module, accumulator: Any, batch: Batch) -> tuple:
  grads, record = micro_step(model, batch)
  accumulator = optax.tree.add(accumulator, grads)  # Sum.
  return accumulator, record | tracing.observe(model, grads, accumulator)


@nnx.jit(donate_argnums=(0, 1))
def loop_end(
  model: nnx.Module, optimizer: nnx.Optimizer, accumulator: Any, counts: list
) -> None:
  count, weights = jnp.array(counts, float).sum(), nnx.state(model, nnx.Param)
  optimizer.update(model, divide(accumulator, count, weights))  # Divide.


def divide(sums: Any, count: jax.Array, like: Any) -> Any:
  """Returns `sums / count` in the types of `like`; 0 if nothing was counted."""
  mean = optax.tree.scale(jnp.where(count > 0, 1 / count, 0), sums)
  return optax.tree.cast_like(mean, like)


@jax.jit
def stack(records: list[dict]) -> dict:
  """Stacks the records of k calls into arrays, as a scan does."""
  return jax.tree.map(lambda *xs: jnp.stack(xs), *records)


def strategies(tx: optax.GradientTransformation, k: int) -> dict[str, tuple]:
  """The switch's settings: an update function, and Optax's optimizer, `tx`."""
  # By default MultiSteps divides by k, which is wrong if the counts differ.
  summing = optax.MultiSteps(
    tx, k, use_grad_mean=False, accumulator_dtype=float
  )
  return {
    'scan': (scan_update, tx),
    'multisteps': (multisteps_update, summing),
    'loop': (loop_update, tx),
    'none': (scan_update, tx),
  }  # `settings.check` sets k to 1 for this.


def create_optimizer(config: ConfigDict, updates_per_epoch: int) -> tuple:
  """Returns the optimizer and its schedule, which see one mean per update."""
  rate, updates = config.learning_rate, config.num_epochs * updates_per_epoch
  schedule = choose(
    config,
    'schedule',
    constant=optax.constant_schedule(rate),
    cosine=optax.warmup_cosine_decay_schedule(
      rate / 10, rate, warmup_steps=updates // 5, decay_steps=updates
    ),
  )
  tx = choose(
    config,
    'optimizer',
    sgd=optax.chain(
      optax.add_decayed_weights(config.weight_decay),
      optax.sgd(schedule, config.momentum or None),
    ),
    adamw=optax.adamw(schedule, weight_decay=config.weight_decay),
  )
  if config.clip_norm:
    tx = optax.chain(optax.clip_by_global_norm(config.clip_norm), tx)
  return tx, schedule


def evaluate(model: nnx.Module, data: input_pipeline.Split, rows: int) -> dict:
  """Scores a micro-batch at a time, or it would need the memory just saved."""
  model = nnx.clone(model)
  model.eval()
  return runs.means(
    [
      jax.jit(score)(model, batch)[1]
      for batch in input_pipeline.batches(data, rows)
    ]
  )


def train_and_evaluate(config: ConfigDict, workdir: str) -> nnx.Module:
  """Trains, writes the results to `workdir`; returns the model in eval mode."""
  config = settings.check(config)
  splits = train_set, test_set = input_pipeline.load(config.dataset)
  shapes = input_pipeline.shapes(splits)
  per_epoch = math.ceil(len(train_set) / config.batch_size)
  model = create_model(config, **shapes)
  tx, schedule = create_optimizer(config, per_epoch)

  memory = sizes.Sizes(config, model, tx, strategies, train_set)
  k = config.accum_steps = memory.choose_k()  # As set, or to fit memory.
  update, tx = choose(config, 'accumulation', **strategies(tx, k))  # The switch
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

  with runs.Run() as run:
    run.start(workdir, config, splits, shapes, model, optimizer)
    while True:  # A resumed run may start, and any may stop, within an epoch.
      epoch, done = divmod(run.updates, per_epoch)
      for superbatch in input_pipeline.batches(
        train_set, config.batch_size, seed=(config.seed, epoch), start=done
      ):
        if run.should_stop():
          break
        micro_batches = input_pipeline.cut(superbatch, k)
        readings = tracing.replay(run, memory, score, micro_batches)  # Memory.
        records = update(model, optimizer, micro_batches)
        run.log(records)
        tracing.log(run, records, readings, schedule)

      run.save(evaluate(model, test_set, config.batch_size // k))
      if run.should_stop():
        break
    tracing.finish(run, memory)
  model.eval()
  return model


def load_model(workdir: str) -> nnx.Module:
  """Returns the model of a run's newest checkpoint, in eval mode."""
  config, shapes, _, arrays = workdirs.read(workdir)
  checkpoints.put_back(arrays, model := create_model(config, **shapes))
  model.eval()
  return model
