"""Refuses a loss or a model whose accumulated gradient would be wrong."""

import warnings

import jax
import jax.numpy as jnp

from gradaccum.core import devices
from gradaccum.core.flat import Arrays, dotted, Path, PyTree


def check_result(result: PyTree) -> None:
  """Checks the form of what `loss_fn` returned."""
  if isinstance(result, tuple) and len(result) == 3:
    loss, count, _ = result
    if jnp.ndim(loss) == 0 and jnp.ndim(count) == 0:
      return
  raise TypeError(
    'loss_fn must return the summed loss, the count (one number) and aux: '
    '`return losses.sum(), losses.size, {}`, or with a mask, '
    '`return losses.sum(where=mask), mask.sum(), {}`.'
  )


def check_dtypes(loss: jax.Array, count: jax.typing.ArrayLike) -> None:
  loss_dtype = jnp.result_type(loss)
  if not jnp.issubdtype(loss_dtype, jnp.floating):
    raise TypeError(f'The loss must be a real float, not {loss_dtype}.')

  count_dtype = jnp.result_type(count)
  if jnp.issubdtype(count_dtype, jnp.floating) and count_dtype.itemsize < 4:
    warnings.warn(
      f'The count is {count_dtype}, which rounds or overflows as it grows. '
      'Count in integers or float32: `mask.sum(dtype=jnp.float32)`.',
      RuntimeWarning,
      stacklevel=2,
    )


def check_axes(
  loss: jax.Array,
  count: jax.typing.ArrayLike,
  weight_axes: devices.Axes,
  named_axes: devices.Axes,
) -> None:
  """Checks that the devices' sums will be added up exactly once.

  Args:
    loss: one device's summed loss.
    count: its count.
    weight_axes: the axes along which all the weights vary. Under `shard_map`
      they include `named_axes`.
    named_axes: the axes in `axis_name`.
  """
  loss_axes = devices.varying(loss)

  never_summed = (loss_axes | devices.varying(count)) - weight_axes
  if never_summed:
    raise ValueError(
      f'The loss or count differs along {set(never_summed)}. Give that as '
      '`axis_name`, so that they are summed over it.'
    )

  summed_twice = (named_axes & weight_axes) - loss_axes
  if summed_twice:
    raise ValueError(
      f'loss_fn already sums over {set(summed_twice)}, and so does '
      "`axis_name`. Return each device's own loss and count."
    )


def check_weights(weights: Arrays, paths: list[Path], in_place: bool) -> None:
  for weight, path in zip(weights, paths, strict=True):
    dtype = jnp.result_type(weight)
    if not jnp.issubdtype(dtype, jnp.inexact):
      raise TypeError(
        f'Cannot train {dotted(path)}, which is {dtype}. Leave it out of '
        '`wrt`, or pass it as an extra argument.'
      )
    if '_overwrite_with_gradient' in path:
      raise ValueError(
        f'Cannot accumulate {dotted(path)}: its gradient is new FP8 state, '
        'which must not be summed. Use bfloat16.'
      )
    if in_place and dtype.itemsize < 4:
      raise TypeError(
        f'Cannot add in place: {dotted(path)} is {dtype}, and sums need '
        'float32. Widen it, or leave `in_place` out.'
      )
