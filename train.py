"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Each *update* of the optimizer learns from one large batch, the *superbatch*. To
save memory, that is cut into k *micro-batches*. A *micro-step* takes the
gradient of one of those, and adds it to a running sum, the *accumulator*. One
rule gives the update that a single pass over the superbatch would: sum the
loss, sum the count of examples, divide once.

`scan_update` and `multisteps_update` are the two usual ways to follow it.
`switch` chooses one, and `train_and_evaluate` has the training loop.
"""

from typing import NamedTuple

from clu import metrics
from flax import nnx
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import optax

import input_pipeline
import models
from support import (
  arrays,
  console,
  guards,
  logs,
  resuming,
  scores,
  settings,
  sizes,
  stopping,
  summary,
  tables,
  trace_rows,
  workdirs,
)
from support.timeline import Timeline
from support.types import (
  Batch,
  Folder,
  Metrics,
  PyTree,
  Record,
  Scores,
  Strategy,
)
import tracing

# A model's arrays are its weights, each an `nnx.Param`, and its *state*: what
# the forward pass may change, such as BatchNorm's averages.
STATE = nnx.Not(nnx.Param)


class Loss(NamedTuple):
  total: jax.Array  # Summed over the examples, not averaged.
  examples: jax.Array  # The count: how many examples are in that sum.
  metrics: Metrics


class Carry(NamedTuple):
  """What one turn of the scan hands to the next."""

  accumulator: nnx.State  # `nnx.State` is Flax's container for any arrays.
  state: nnx.State


def create_model(
  config: ConfigDict,
  image_shape: tuple[int, ...] = (28, 28, 1),
  num_classes: int = 10,
) -> nnx.Module:
  """Returns the model that the config names."""
  model_class = settings.choose(config, 'model', cnn=models.CNN, mlp=models.MLP)
  return model_class(
    nnx.Rngs(config.seed),
    config.norm,
    config.dropout_rate,
    image_shape=image_shape,
    num_classes=num_classes,
  )


def loss_fn(model: nnx.Module, batch: Batch) -> Loss:
  """Returns the *summed* loss, the count of examples, and the metrics."""
  # An epoch's last batch is padded to the usual size. The mask is false there,
  # so that the loss and BatchNorm skip it. `key` seeds each example's dropout.
  mask = batch['mask']
  labels = batch['label']
  logits = model(batch['image'] / 255, mask, batch['key'])

  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  assert losses.shape == mask.shape  # Or they would broadcast, in silence.
  accuracy = metrics.Accuracy.from_model_output(
    logits=logits, labels=labels, mask=mask
  )
  return Loss(jnp.sum(losses, where=mask), jnp.sum(mask), accuracy)


def score(model: nnx.Module, batch: Batch) -> tuple[jax.Array, Record]:
  """Runs `loss_fn` on all devices. Returns the loss, and a *record* to log."""
  batch = input_pipeline.over_devices(batch)
  loss, count, batch_metrics = loss_fn(model, batch)
  return loss, Record(loss=loss, count=count, metrics=batch_metrics)


def micro_step(model: nnx.Module, batch: Batch) -> tuple[nnx.State, Record]:
  """Returns the gradient of one micro-batch's summed loss, and its record."""
  guards.refuse_written_weights(score, model, batch)
  state_before = nnx.clone(nnx.state(model, STATE))

  # `has_aux` passes the record through. `allow_int` tolerates integer state.
  grads, record = nnx.grad(score, has_aux=True, allow_int=True)(model, batch)
  grads = nnx.state(grads, nnx.Param)
  # Add any number to the record, and it appears in trace.jsonl. For example:
  # record['largest'] = optax.tree.norm(grads, ord='inf')

  # A micro-batch of nothing but padding must leave no trace. Its gradient is
  # 0, or NaN if a layer such as BatchNorm divides by the number of examples.
  is_empty = record['count'] == 0
  grads = optax.tree.where(is_empty, zero_nans(grads), grads)
  record = optax.tree.where(is_empty, zero_nans(record), record)
  state = optax.tree.where(is_empty, state_before, nnx.state(model, STATE))
  nnx.update(model, state)
  return grads, record


# *Donating* the model and the optimizer lets new arrays overwrite the old.
@nnx.jit(donate_argnums=(0, 1))
def scan_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> Record:
  """The first way: one compiled call loops over the k micro-batches."""
  # A compiled loop can't change an object made outside it. So take the model
  # apart, and let each turn of the loop put together a copy of its own.
  graphdef = nnx.graphdef(model)  # Its structure, without the arrays.
  weights = nnx.state(model, nnx.Param)
  state = nnx.state(model, STATE)

  # `lax.scan` runs `carry, record = turn(carry, batch)` for each micro-batch.
  # It returns the last carry, and the k records stacked into arrays.
  def turn(carry: Carry, batch: Batch) -> tuple[Carry, Record]:
    accumulator, state = carry
    copy = nnx.merge(graphdef, weights, state, copy=True)  # Copies no array.
    grads, record = micro_step(copy, batch)  # Its activations end here.
    accumulator = optax.tree.add(accumulator, grads)  # Sum.
    record['observed'] = tracing.observe(copy, grads, accumulator)
    return Carry(accumulator, nnx.state(copy, STATE)), record

  zeros = optax.tree.zeros_like(weights, float)  # JAX's `float` is float32.
  carry, records = jax.lax.scan(turn, Carry(zeros, state), micro_batches)
  nnx.update(model, carry.state)

  count = records['count'].sum(dtype=float)  # Count.
  grads = divide(carry.accumulator, count, like=weights)  # Divide once.
  optimizer.update(model, grads)
  return records


def multisteps_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> Record:
  """The second way: k compiled calls. `optax.MultiSteps` holds the sum."""
  count = micro_batches['mask'].sum(dtype=float)  # Count, as `loss_fn` does.
  records = []
  for batch in input_pipeline.unstack(micro_batches):
    records.append(multisteps_turn(model, optimizer, batch, count))
  return stack(records)


@nnx.jit(donate_argnums=(0, 1))
def multisteps_turn(
  model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch, count: jax.Array
) -> Record:
  """An ordinary training step, but only every k-th call moves the weights."""
  grads, record = micro_step(model, batch)
  record['observed'] = tracing.observe_multisteps(
    model, grads, optimizer, count
  )

  # MultiSteps runs the optimizer as soon as it has the sum, so we divide first:
  # a / count + b / count is (a + b) / count.
  optimizer.update(model, divide(grads, count, like=grads))  # Divide, and sum.

  record['divisor'] = count
  record['mini_step'] = optimizer.opt_state.mini_step[...]
  record['gradient_step'] = optimizer.opt_state.gradient_step[...]
  return record


def loop_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> Record:
  """To compare with: a loop in Python, as people write it in PyTorch."""
  accumulator = optax.tree.zeros_like(nnx.state(model, nnx.Param), float)
  records = []
  for batch in input_pipeline.unstack(micro_batches):
    accumulator, record = loop_turn(model, accumulator, batch)
    records.append(record)

  stacked = stack(records)
  loop_end(model, optimizer, accumulator, stacked['count'])
  return stacked


@nnx.jit(donate_argnums=(0, 1))
def loop_turn(
  model: nnx.Module, accumulator: nnx.State, batch: Batch
) -> tuple[nnx.State, Record]:
  grads, record = micro_step(model, batch)
  accumulator = optax.tree.add(accumulator, grads)  # Sum.
  record['observed'] = tracing.observe(model, grads, accumulator)
  return accumulator, record


@nnx.jit(donate_argnums=(0, 1))
def loop_end(
  model: nnx.Module,
  optimizer: nnx.Optimizer,
  accumulator: nnx.State,
  counts: jax.Array,
) -> None:
  weights = nnx.state(model, nnx.Param)
  count = counts.sum(dtype=float)  # Count.
  grads = divide(accumulator, count, like=weights)  # Divide once.
  optimizer.update(model, grads)


def divide(sums: nnx.State, count: jax.Array, like: nnx.State) -> nnx.State:
  """Returns `sums / count` in the types of `like`; 0 if nothing was counted."""
  scale = jnp.where(count > 0, 1 / count, 0)
  means = optax.tree.scale(scale, sums)
  return optax.tree.cast_like(means, like)


def zero_nans(tree: PyTree) -> PyTree:
  """Replaces each NaN or infinity with 0."""
  return jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), tree)


@jax.jit
def stack(records: list[Record]) -> Record:
  """Stacks the records of k calls into arrays, as a scan does."""
  return jax.tree.map(lambda *values: jnp.stack(values), *records)


def create_optimizer(
  config: ConfigDict, updates_per_epoch: int
) -> tuple[optax.GradientTransformation, optax.Schedule]:
  """Returns Optax's optimizer, which gets one mean gradient per update."""
  updates = config.num_epochs * updates_per_epoch
  cosine = optax.warmup_cosine_decay_schedule(
    init_value=config.learning_rate / 10,
    peak_value=config.learning_rate,
    warmup_steps=updates // 5,
    decay_steps=updates,
  )
  constant = optax.constant_schedule(config.learning_rate)
  schedule = settings.choose(
    config, 'schedule', constant=constant, cosine=cosine
  )

  sgd = optax.chain(
    optax.add_decayed_weights(config.weight_decay),
    optax.sgd(schedule, config.momentum or None),
  )
  adamw = optax.adamw(schedule, weight_decay=config.weight_decay)
  tx = settings.choose(config, 'optimizer', sgd=sgd, adamw=adamw)
  if config.clip_norm:
    tx = optax.chain(optax.clip_by_global_norm(config.clip_norm), tx)
  return tx, schedule


def evaluate(
  model: nnx.Module, split: input_pipeline.Split, micro_batch_size: int
) -> Scores:
  """Scores a micro-batch at a time, or it would need the memory just saved."""
  model = nnx.clone(model)
  model.eval()
  records = []
  for batch in input_pipeline.batches(split, micro_batch_size):
    _, record = jax.jit(score)(model, batch)
    records.append(record)
  return scores.average(records)


def switch(
  accumulation: str, tx: optax.GradientTransformation, k: int
) -> Strategy:
  """The switch: returns the function that makes an update, and its optimizer.

  `compiled` lists the jitted functions that the update calls, so that we can
  ask the compiler how much memory they need.
  """
  if accumulation == 'multisteps':
    # By default MultiSteps divides by k, which is wrong if the counts differ.
    summing_tx = optax.MultiSteps(
      tx, k, use_grad_mean=False, accumulator_dtype=float
    )
    return Strategy(multisteps_update, summing_tx, compiled=[multisteps_turn])

  if accumulation == 'loop':
    return Strategy(loop_update, tx, compiled=[loop_turn, loop_end])

  # That leaves 'scan', and 'none', which is a scan with k = 1.
  return Strategy(scan_update, tx, compiled=[scan_update])


def train_and_evaluate(config: ConfigDict, workdir: Folder) -> nnx.Module:
  """Trains, writes the results to `workdir`; returns the model in eval mode."""
  config = settings.check(config)
  train_set, test_set = input_pipeline.load(config.dataset)
  data = input_pipeline.describe(train_set, test_set)
  timeline = Timeline.from_config(config, len(train_set))
  model = create_model(
    config, image_shape=data.image_shape, num_classes=data.num_classes
  )
  tx, schedule = create_optimizer(config, timeline.updates_per_epoch)

  # k is `config.accum_steps`, unless the config asks to fit a memory limit.
  example = input_pipeline.one_example(train_set)
  estimator = sizes.Estimator(switch, model, tx, example, config.batch_size)
  k = sizes.choose_k(config, estimator)
  strategy = switch(config.accumulation, tx, k)
  optimizer = nnx.Optimizer(model, strategy.tx, wrt=nnx.Param)

  with (
    stopping.hold_signals() as stop,
    workdirs.use(workdir) as path,
    logs.Logs(path) as log,
  ):
    # A `step` is an update's number. A new run starts from 0.
    checkpointer = resuming.Checkpointer(path, model, optimizer)
    first_step, epoch_tally = checkpointer.start(config, k, data)
    log.start(first_step)
    console.say(summary.opening(config, k, first_step))
    superbatches = input_pipeline.superbatches(
      train_set, config.batch_size, config.seed, first_step
    )

    step = first_step  # In case there is nothing left to do.
    for step in console.progress(first_step + 1, timeline.last_step):
      micro_batches = input_pipeline.cut(next(superbatches), k)
      replay = None
      if timeline.is_shown(step):  # Measure its memory, pass by pass.
        replay = tracing.replay(
          config, score, switch, model, micro_batches, estimator
        )

      records = strategy.update(model, optimizer, micro_batches)
      guards.check_update(step, records)
      epoch_tally.add(records)

      if timeline.is_traced(step):
        peak = estimator.sizes(config.accumulation, k)['peak']
        rows = trace_rows.create(
          step, timeline, schedule, model, records, replay, peak
        )
        log.add_trace(rows)
        if timeline.is_shown(step):
          console.say(tables.micro_steps(rows, tracing.possible_causes(model)))

      if step % timeline.updates_per_epoch == 0:
        test_scores = evaluate(model, test_set, config.batch_size // k)
        log.add_epoch(step, timeline, epoch_tally, test_scores)
        epoch_tally = scores.Tally()
        checkpointer.save(step, epoch_tally, test_scores)

      if stop.is_requested():  # By Ctrl-C, or SIGTERM.
        break

    # The run may have ended within an epoch.
    test_scores = evaluate(model, test_set, config.batch_size // k)
    checkpointer.save(step, epoch_tally, test_scores)
    summary.finish(path, config, k, estimator, step, test_scores)

  model.eval()
  return model


def load_model(workdir: Folder) -> nnx.Module:
  """Returns the model of a run's newest checkpoint, in eval mode."""
  run = workdirs.read(workdir)
  model = create_model(
    run.config,
    image_shape=run.data.image_shape,
    num_classes=run.data.num_classes,
  )
  arrays.restore(run.arrays, model)
  model.eval()
  return model
