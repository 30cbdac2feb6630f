"""The step that `plan` sized, as source code for the reader to paste."""

from flax import nnx

from gradaccum.measure import sizing

_FOR_NNX = """\
# `optimizer` is an nnx.Optimizer, with no MultiSteps in it.
@nnx.jit({jit_options})
def step(model, optimizer, superbatch{args}):
  accumulate = gradaccum.value_and_grad({loss_fn}, k={k}{wrt})
  (loss, aux), grads = accumulate(model, superbatch{args})
  optimizer.update(model, grads{value})
  return loss, aux"""

_FOR_A_PYTREE = """\
from flax import nnx

# `tx` is the Optax optimizer, with no MultiSteps in it.
@nnx.jit({jit_options})
def step(params, opt_state, superbatch{args}):
  accumulate = gradaccum.value_and_grad({loss_fn}, k={k})
  (loss, aux), grads = accumulate(params, superbatch{args})
  updates, opt_state = tx.update(grads, opt_state, params{value})
  return optax.apply_updates(params, updates), opt_state, loss, aux"""


def training_step(steps: sizing.Steps, k: int) -> str:
  """Returns the definition of a jitted, donated `step` that accumulates."""
  jit_options = 'donate_argnums=(0, 1)'
  static_positions = tuple(
    position
    for position, arg in enumerate(steps.args, start=3)
    if isinstance(arg, str | bool)
  )
  if static_positions:
    jit_options += f', static_argnums={static_positions}'

  name = getattr(steps.loss_fn, '__name__', '')
  template = _FOR_NNX if steps.is_nnx else _FOR_A_PYTREE
  return template.format(
    jit_options=jit_options,
    loss_fn=name if name.isidentifier() else 'loss_fn',
    k=k,
    args=', *args' if steps.args else '',
    wrt='' if steps.wrt is nnx.Param else ', wrt=optimizer.wrt',
    value=', value=loss' if steps.optimizer_needs_loss() else '',
  )
