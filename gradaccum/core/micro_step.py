"""Takes one micro-batch's gradient, and adds it to the running sums."""

from collections.abc import Callable
import dataclasses
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp
import optax

from gradaccum.core import devices, guards
from gradaccum.core.flat import Arrays, ArraysAt, Flat, LossFn, PyTree

Observer = Callable[[PyTree, PyTree], PyTree]
Backward = Any  # The function that `jax.vjp` returns. JAX exports no type.

# An array of up to this many numbers is too small to matter to the peak.
_SMALL = 2**14


class Total(NamedTuple):
  """The sums over the micro-batches so far."""

  loss: jax.Array
  count: jax.Array  # type: ignore[assignment]  # It hides `tuple.count`.
  grads: Arrays  # The accumulator.
  count_grads: Arrays | None = None  # Only if the count depends on the weights.


class Outputs(NamedTuple):
  """What a micro-step returns."""

  arrays: Arrays  # `Flat.arrays`, as `loss_fn` left them.
  is_real: jax.Array  # False if the micro-batch was only padding.
  total: Total
  aux: PyTree


class _Differentiated(NamedTuple):
  """The numbers whose gradients we need.

  The count is None unless it depends on the weights. The backward pass starts
  from a *seed* of this form, which has 1 for the number to differentiate.
  """

  loss: jax.Array
  count: jax.typing.ArrayLike | None  # type: ignore[assignment]


class _Added(NamedTuple):
  grads: Arrays | None  # This micro-batch's own. In place, there is none.
  accumulator: Arrays  # With those added.


def zeros(weights: Arrays) -> Total:
  """Returns the total before the first micro-step."""
  axes = frozenset.intersection(*map(devices.varying, weights))
  return Total(
    loss=devices.vary(jnp.zeros((), float), axes),
    count=devices.vary(jnp.zeros((), float), axes),
    grads=[jnp.zeros_like(weight, _sum_dtype(weight)) for weight in weights],
  )


def widen(tree: PyTree) -> PyTree:
  """Casts each array to the type that it is summed in."""
  return jax.tree.map(lambda array: jnp.asarray(array, _sum_dtype(array)), tree)


def _sum_dtype(array: jax.Array) -> jnp.dtype:
  """Sums need float32 at least: in bfloat16, 256 + 1 is 256."""
  return jnp.result_type(array, jnp.float32)


@dataclasses.dataclass
class MicroStep:
  """A micro-step, with all that stays the same during one update."""

  loss_fn: LossFn
  flat: Flat
  params: ArraysAt  # The weights, trained or frozen, before the update.
  axes: devices.Axes  # Those of `axis_name`.
  in_place: bool
  observe: Observer | None

  def __call__(self, arrays: Arrays, total: Total, batch: PyTree) -> Outputs:
    flat = self.flat
    weights = arrays[: flat.trained]
    others = arrays[flat.trained :]

    def forward(weights: Arrays) -> tuple[_Differentiated, PyTree]:
      result, new_arrays = flat.call(self.loss_fn, weights + others, batch)
      guards.check_result(result)
      loss, count, aux = result
      sums = _Differentiated(loss, count if _has_gradient(count) else None)
      return sums, (count, aux, new_arrays)

    sums, backward, extras = jax.vjp(forward, weights, has_aux=True)
    count, aux, new_arrays = extras
    loss = sums.loss
    guards.check_dtypes(loss, count)
    guards.check_axes(loss, count, devices.varying(total.loss), self.axes)
    guards.check_weights(weights, flat.paths[: flat.trained], self.in_place)

    # Padding counts 0, and its loss is 0 or not finite.
    is_real = (count != 0) | (jnp.isfinite(loss) & (loss != 0))

    seed = _Differentiated(
      loss=jnp.ones_like(loss), count=optax.tree.zeros_like(sums.count)
    )
    grads, accumulator = self._add(total.grads, backward, seed, is_real)
    if self.observe and grads is not None:
      seen = self.observe(flat.like_model(grads), flat.like_model(accumulator))
      aux = aux, seen

    count_grads = total.count_grads
    if sums.count is not None:  # This takes a second backward pass.
      if count_grads is None:
        count_grads = zeros(weights).grads
      seed = _Differentiated(
        loss=jnp.zeros_like(loss), count=jnp.ones_like(sums.count)
      )
      _, count_grads = self._add(count_grads, backward, seed, is_real)

    loss = widen(jnp.where(is_real, loss, 0))
    count = widen(count)
    total = Total(
      total.loss + loss, total.count + count, accumulator, count_grads
    )
    return Outputs(new_arrays, is_real, total, aux)

  def _add(
    self,
    accumulator: Arrays,
    backward: Backward,
    seed: _Differentiated,
    is_real: jax.Array,
  ) -> _Added:
    if self.in_place:
      return _Added(None, _add_in_place(accumulator, backward, seed, is_real))
    grads = _gradient(backward, seed, is_real)
    return _Added(grads, optax.tree.add(accumulator, grads))


def _gradient(
  backward: Backward, seed: _Differentiated, is_real: jax.Array
) -> Arrays:
  """Runs the backward pass, and drops the NaNs of padding.

  It can't drop all of what looks like padding, since a loss of 0 with a count
  of 0 may still have a real gradient.
  """
  (grads,) = backward(seed)
  return [
    jnp.where(is_real | jnp.isfinite(grad), grad, jnp.zeros_like(grad))
    for grad in widen(grads)
  ]


def _add_in_place(
  accumulator: Arrays,
  backward: Backward,
  seed: _Differentiated,
  is_real: jax.Array,
) -> Arrays:
  """Runs the backward pass so that it adds straight into the accumulator.

  A NaN that has been added can't be taken out again. So what looks like padding
  is skipped, unless a trial finds that it has a real gradient.
  """
  if not hasattr(backward, 'with_refs'):
    raise ValueError(
      f'JAX {jax.__version__} cannot add in place. Upgrade it, or leave '
      '`in_place` out.'
    )

  def has_real_gradient() -> jax.Array:
    # The trial reads only small arrays, so XLA never computes the large ones.
    (grads,) = backward(seed)
    size_limit = max(_SMALL, min(grad.size for grad in grads))
    small_grads = [grad for grad in grads if grad.size <= size_limit]
    magnitude = sum(abs(grad).sum() for grad in small_grads)
    magnitude = devices.average(jnp.asarray(magnitude), like=is_real)
    return is_real | (jnp.isfinite(magnitude) & (magnitude > 0))

  def add(accumulator: Arrays) -> Arrays:
    refs = [jax.new_ref(array) for array in accumulator]
    backward.with_refs(refs)(seed)
    return [jax.freeze(ref) for ref in refs]

  def skip(accumulator: Arrays) -> Arrays:
    return accumulator

  should_add = lax.cond(is_real, lambda: is_real, has_real_gradient)
  return lax.cond(should_add, add, skip, accumulator)


def _has_gradient(count: jax.typing.ArrayLike) -> bool:
  """Whether the count depends on the weights.

  We pass it through an identity function with a derivative rule of our own.
  JAX calls such a rule only for a value that it is differentiating.
  """
  if not jnp.issubdtype(jnp.result_type(count), jnp.inexact):
    return False

  rule_was_called = False
  identity = jax.custom_jvp(lambda value: value)

  @identity.defjvp
  def rule(
    values: tuple[jax.Array], tangents: tuple[jax.Array]
  ) -> tuple[jax.Array, jax.Array]:
    nonlocal rule_was_called
    rule_was_called = True
    return values[0], tangents[0]

  identity(count)
  return rule_was_called
