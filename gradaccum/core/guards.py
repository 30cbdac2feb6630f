"""Refuses a loss or a model whose accumulated gradient would be wrong."""

from typing import Any
import warnings

import jax
import jax.numpy as jnp

from gradaccum.core.devices import varying
from gradaccum.core.flat import dotted


def check_result(result: Any) -> None:
  is_triple = isinstance(result, tuple) and len(result) == 3
  if not is_triple or jnp.ndim(result[0]) or jnp.ndim(result[1]):
    raise TypeError(
      'loss_fn must return the summed loss, the count (one '
      'number) and aux: `return losses.sum(), len(losses), {}`'
    )


def check_sums(loss: Any, count: Any, own: frozenset, axes: frozenset) -> None:
  """`own` are the mesh axes along which the weights differ between devices."""
  if not jnp.issubdtype(dtype := jnp.result_type(loss), jnp.floating):
    raise TypeError(f'The loss must be a real float, not {dtype}.')

  dtype = jnp.result_type(count)
  if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
    warnings.warn(
      f'The count is {dtype}, which rounds or overflows as it grows. Count '
      'in integers or float32: `mask.sum(dtype=jnp.float32)`.',
      RuntimeWarning,
      stacklevel=2,
    )

  if unnamed := (varying(loss) | varying(count)) - own:
    raise ValueError(
      f'The loss or count differs along {set(unnamed)}. Give '
      'that as `axis_name`, so that they are summed over it.'
    )
  if summed := (axes & own) - varying(loss):
    raise ValueError(
      f'loss_fn already sums over {set(summed)}, and so does '
      "`axis_name`. Return each device's own loss and count."
    )


def check_weights(
  weights: list, paths: list, backward: Any, in_place: bool
) -> None:
  if in_place and not hasattr(backward, 'with_refs'):
    raise ValueError(
      f'JAX {jax.__version__} cannot add in place. Upgrade it, '
      'or leave `in_place` out.'
    )

  for path, dtype in zip(paths, map(jnp.result_type, weights), strict=False):
    if not jnp.issubdtype(dtype, jnp.inexact):
      raise TypeError(
        f'Cannot train {dotted(path)}, which is {dtype}. Leave '
        'it out of `wrt`, or pass it as an extra argument.'
      )
    if '_overwrite_with_gradient' in path:
      raise ValueError(
        f'Cannot accumulate {dotted(path)}: its gradient is new '
        'FP8 state, which must not be summed. Use bfloat16.'
      )
    if in_place and dtype.itemsize < 4:
      raise TypeError(
        f'Cannot add in place: {dotted(path)} is {dtype}, and '
        'sums need float32. Widen it, or leave `in_place` out.'
      )
