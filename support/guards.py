"""Stops a run whose gradients would be wrong, or are no longer finite."""

from flax import nnx
import jax
from jax.extend import core
import numpy as np

from support import InputError, trees
from support.types import Batch, Record, ScoreFn


def check_update(step: int, records: Record) -> None:
  """Raises unless each micro-step was finite, and rightly counted."""
  losses = np.asarray(records['loss'], float)
  counts = np.asarray(records['count'], float)
  grad_norms = np.asarray(records['observed'].grad_norm)

  for index, loss in enumerate(losses):
    if not np.isfinite(loss):
      seen = f'the loss is {loss}'
    elif not np.isfinite(grad_norms[index]):
      seen = (
        f'the loss is finite ({loss:.4g}), but the norm of its gradient is '
        f'{grad_norms[index]}'
      )
    else:
      continue

    message = (
      f'Training stopped. In update {step}, micro-step {index + 1} of '
      f'{len(losses)}, whose count is {counts[index]:g}, {seen}. This update '
      'was not saved.'
    )
    if step == 1:
      message += ' No weight had moved yet, so look at the loss and the data.'
    raise FloatingPointError(message)

  if 'divisor' in records and not np.allclose(records['divisor'], counts.sum()):
    raise InputError(
      '`multisteps_update` must count as `loss_fn` does. It counted '
      f'{records["divisor"][0]:g}, and `loss_fn` {counts.sum():g}.'
    )


def refuse_written_weights(
  score: ScoreFn, model: nnx.Module, batch: Batch
) -> None:
  """Raises if the forward pass writes a weight, as `nnx.WeightNorm` does.

  A scan would drop that change, and the other strategies would make it k times.
  This only traces the forward pass, so it adds nothing to the compiled update.
  """
  graphdef = nnx.graphdef(model)
  weights = nnx.state(model, nnx.Param)
  state = nnx.state(model, nnx.Not(nnx.Param))

  def weights_after_forward(weights: nnx.State) -> nnx.State:
    copy = nnx.merge(graphdef, weights, state, copy=True)
    score(copy, batch)
    return nnx.state(copy, nnx.Param)

  jaxpr = jax.make_jaxpr(weights_after_forward)(weights).jaxpr
  origins = _origins(jaxpr)
  for position, name in enumerate(trees.by_name(weights)):
    if origins[position] != position:
      raise InputError(
        f'The forward pass writes the weight {name}, so accumulating would '
        "give another update than the whole batch's. Use a layer that leaves "
        'its weights alone, or gradaccum.value_and_grad, which keeps the write.'
      )


def _origins(jaxpr: core.Jaxpr) -> list[int | None]:
  """For each output, returns which input it is, or None if it is computed."""
  origin_by_id: dict[int, int | None] = {
    id(variable): position for position, variable in enumerate(jaxpr.invars)
  }

  # `nnx.remat` and `nnx.jit` hand back all the weights that they were given.
  # So follow each variable through the bodies of such calls.
  for call in jaxpr.eqns:
    body = call.params.get('jaxpr')
    if body is None:
      continue
    if isinstance(body, core.ClosedJaxpr):
      body = body.jaxpr
    for output, position in zip(call.outvars, _origins(body), strict=False):
      if position is not None:
        argument = call.invars[position]
        origin_by_id[id(output)] = origin_by_id.get(id(argument))

  return [origin_by_id.get(id(output)) for output in jaxpr.outvars]
