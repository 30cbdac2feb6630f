"""Trains a classifier on MNIST, accumulating gradients over micro-batches.

Each *update* of the optimizer learns from one large batch, the *superbatch*. To
save memory, that is cut into k *micro-batches*. A *micro-step* takes the
gradient of one of those, and adds it to a running sum, the *accumulator*.

To get the gradient that a single pass over the superbatch would give, each
micro-step differentiates its *summed* loss, and we divide by the number of
examples in the whole superbatch. In short: sum the loss, sum the count, divide
once.

`scan_update` and `multisteps_update` are the two usual ways to do that.
`switch` chooses one, and `train_and_evaluate` has the training loop.
"""

import functools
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
  InputError,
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
  Record,
  Scores,
  Strategy,
)
import tracing

# A model has weights, each an `nnx.Param`. Its other arrays are its *state*,
# which the forward pass may change: BatchNorm's averages, for example.
NOT_WEIGHTS = nnx.Not(nnx.Param)  # A filter that selects the state.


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
  # The mask is true for real examples. It is false for the padding that fills
  # up an epoch's last batch, which the loss and BatchNorm must skip.
  mask = batch['mask']
  labels = batch['label']
  # Each example has a random key of its own, for dropout.
  logits = model(batch['image'] / 255, mask, batch['key'])

  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  assert losses.shape == mask.shape  # Broadcasting would give a wrong sum.
  accuracy = metrics.Accuracy.from_model_output(
    logits=logits, labels=labels, mask=mask
  )
  return Loss(jnp.sum(losses, where=mask), jnp.sum(mask), accuracy)


def score(model: nnx.Module, batch: Batch) -> tuple[jax.Array, Record]:
  """Returns the summed loss to differentiate, and a *record* to log."""
  batch = input_pipeline.over_devices(batch)  # If there are several.
  loss, count, batch_metrics = loss_fn(model, batch)
  return loss, Record(loss=loss, count=count, metrics=batch_metrics)


def micro_step(model: nnx.Module, batch: Batch) -> tuple[nnx.State, Record]:
  """Returns the gradient of one micro-batch's summed loss, and its record."""
  guards.refuse_written_weights(score, model, batch)  # Only a check.
  state_before = nnx.clone(nnx.state(model, NOT_WEIGHTS))

  # The forward pass keeps values for the backward pass, the *activations*. They
  # exist only during this call, and that is how accumulation saves memory.
  # `has_aux` says that `score` returns a record beside the loss.
  grads, record = nnx.grad(score, has_aux=True, allow_int=True)(model, batch)
  # Depending on Flax's settings, `nnx.grad` may cover the model's state too,
  # which can hold integers. So we allow those above, and keep only the weights'
  # gradients here.
  grads = nnx.state(grads, nnx.Param)

  # Add any number to the record, and it appears in trace.jsonl. For example:
  # record['largest'] = optax.tree.norm(grads, ord='inf')
  return undo_if_all_padding(model, state_before, grads, record)


# *Donating* arguments 0 and 1, the model and the optimizer, lets JAX reuse
# their memory for their new values.
@nnx.jit(donate_argnums=(0, 1))
def scan_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> Record:
  """The first way: one compiled call loops over the k micro-batches."""
  # A compiled loop can't change an object made outside it. So take the model
  # apart, and let each turn of the loop put together a model of its own.
  graphdef = nnx.graphdef(model)  # Its structure, without the arrays.
  weights = nnx.state(model, nnx.Param)
  state = nnx.state(model, NOT_WEIGHTS)

  # `lax.scan` runs `carry, record = turn(carry, batch)` for each micro-batch.
  # It returns the last carry, and the k records stacked into arrays.
  def turn(carry: Carry, batch: Batch) -> tuple[Carry, Record]:
    accumulator, state = carry
    # `copy=True` makes new objects, but they share the arrays: no memory cost.
    turn_model = nnx.merge(graphdef, weights, state, copy=True)
    grads, record = micro_step(turn_model, batch)
    accumulator = optax.tree.add(accumulator, grads)  # Sum.
    record['observed'] = tracing.observe(turn_model, grads, accumulator)
    return Carry(accumulator, nnx.state(turn_model, NOT_WEIGHTS)), record

  # Sum in JAX's `float`, which is float32. A sum in 16 bits would lose digits.
  zeros = optax.tree.zeros_like(weights, float)
  carry, records = jax.lax.scan(turn, Carry(zeros, state), micro_batches)
  nnx.update(model, carry.state)

  count = records['count'].sum(dtype=float)  # Count the real examples.
  grads = divide(carry.accumulator, count, dtypes_of=weights)  # Divide once.
  optimizer.update(model, grads)
  return records


def multisteps_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> Record:
  """The second way: k compiled calls. `optax.MultiSteps` holds the sum."""
  # Even the first call needs the whole superbatch's count. So we count in
  # advance, from the mask, which must be how `loss_fn` counts too.
  count = micro_batches['mask'].sum(dtype=float)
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

  # MultiSteps adds up what we give it, and applies the sum in the k-th call. So
  # we can't divide afterwards. Dividing each gradient by the superbatch's count
  # comes to the same: a / count + b / count is (a + b) / count.
  optimizer.update(model, divide(grads, count, dtypes_of=grads))

  # Only for the log. `[...]` reads the array in an `nnx.Variable`.
  record['divisor'] = count
  record['mini_step'] = optimizer.opt_state.mini_step[...]
  record['gradient_step'] = optimizer.opt_state.gradient_step[...]
  return record


def loop_update(
  model: nnx.Module, optimizer: nnx.Optimizer, micro_batches: Batch
) -> Record:
  """A third way, for comparison: a loop in Python, as is usual in PyTorch."""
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
  count = counts.sum(dtype=float)  # Count the real examples.
  grads = divide(accumulator, count, dtypes_of=weights)  # Divide once.
  optimizer.update(model, grads)


def divide(
  sums: nnx.State, count: jax.Array, dtypes_of: nnx.State
) -> nnx.State:
  """Returns `sums / count` in the given dtypes, or 0 if the count is 0."""
  scale = jnp.where(count > 0, 1 / count, 0)
  means = optax.tree.scale(scale, sums)
  return optax.tree.cast_like(means, dtypes_of)


def undo_if_all_padding(
  model: nnx.Module, state_before: nnx.State, grads: nnx.State, record: Record
) -> tuple[nnx.State, Record]:
  """Drops the NaNs and the new state of a micro-batch with no real examples.

  A layer such as BatchNorm computes 0 / 0 there, and the NaNs would reach the
  gradient, the record and the model's state.

  Finite numbers are kept. Under our `loss_fn` that gradient is 0 anyway, but
  some losses sum over examples that they don't count.
  """
  is_empty = record['count'] == 0
  state_after = nnx.state(model, NOT_WEIGHTS)
  nnx.update(model, optax.tree.where(is_empty, state_before, state_after))

  def clean(array: jax.Array) -> jax.Array:
    finite = jnp.nan_to_num(array, nan=0, posinf=0, neginf=0)
    return jnp.where(is_empty, finite, array)

  return jax.tree.map(clean, grads), jax.tree.map(clean, record)


@jax.jit
def stack(records: list[Record]) -> Record:
  """Stacks the records of k calls into arrays, as a scan does."""
  return jax.tree.map(lambda *values: jnp.stack(values), *records)


def create_optimizer(
  config: ConfigDict, updates_per_epoch: int
) -> tuple[optax.GradientTransformation, optax.Schedule]:
  """Returns Optax's optimizer, known as `tx`, and its learning rates."""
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
    # None, unlike 0, spares the memory for the momentum.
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
  """Returns the mean loss and metrics over a data set.

  It takes a micro-batch at a time, so that it needs no more memory than
  training does.
  """
  model = nnx.clone(model)
  model.eval()
  # `jax.jit` will do, since there are no changes to the model to keep.
  compiled_score = jax.jit(score)
  records = []
  for batch in input_pipeline.batches(split, micro_batch_size):
    _, record = compiled_score(model, batch)
    records.append(record)
  return scores.average(records)


@functools.cache  # A new `optax.MultiSteps` would have to be compiled anew.
def switch(
  accumulation: str, tx: optax.GradientTransformation, k: int
) -> Strategy:
  """The switch: returns the update function, and the `tx` to use with it.

  `compiled` lists the jitted functions that the update calls, so that we can
  ask the compiler how much memory they need.
  """
  if accumulation in ('scan', 'none'):  # For 'none', k is 1.
    return Strategy(scan_update, tx, compiled=[scan_update])

  if accumulation == 'multisteps':
    # By default MultiSteps averages the k gradients. That is wrong if the
    # micro-batches have different numbers of real examples.
    summing_tx = optax.MultiSteps(
      tx, k, use_grad_mean=False, accumulator_dtype=float
    )
    return Strategy(multisteps_update, summing_tx, compiled=[multisteps_turn])

  if accumulation == 'loop':
    return Strategy(loop_update, tx, compiled=[loop_turn, loop_end])

  raise InputError(
    f'accumulation={accumulation!r} must be one of scan, multisteps, loop, '
    'none.'
  )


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

  # The estimator asks the compiler how much memory an update needs. One example
  # gives it the shapes. Without a memory limit, k is `config.accum_steps`.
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
    # A new run has done 0 updates. A resumed one is restored here.
    checkpointer = resuming.Checkpointer(path, model, optimizer)
    updates_done, epoch_tally = checkpointer.start(config, k, data)
    log.start(updates_done)
    console.say(summary.opening(config, k, updates_done))
    superbatches = input_pipeline.superbatches(
      train_set, config.batch_size, config.seed, updates_done
    )

    # `step` numbers the updates, from 1.
    step = updates_done  # It stays at that if none are left.
    for step in console.progress(updates_done + 1, timeline.last_step):
      micro_batches = input_pipeline.cut(next(superbatches), k)
      replay = None
      if timeline.prints_table(step):
        # Only for the table: measure each forward and backward pass.
        replay = tracing.replay(
          config, loss_fn, score, switch, model, micro_batches, estimator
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
        if timeline.prints_table(step):
          console.say(tables.micro_steps(rows, tracing.possible_causes(model)))

      if timeline.ends_epoch(step):
        test_scores = evaluate(model, test_set, config.batch_size // k)
        log.add_epoch(step, timeline, epoch_tally, test_scores)
        epoch_tally = scores.Tally()
        checkpointer.save(step, epoch_tally, test_scores)

      if stop.is_requested():  # By Ctrl-C, or SIGTERM.
        break

    is_saved = step > updates_done and timeline.ends_epoch(step)
    if not is_saved:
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
