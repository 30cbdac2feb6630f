"""Convolution and pooling that are fast on XLA's CPU back end.

Inside `lax.scan`, XLA's CPU back end runs the gradient of a stock convolution
many times slower than outside. Matrix products have no such cliff, so this
file writes the convolution as those. Accelerators keep the stock operations.
Nothing here is about accumulation; docs/performance.md has the figures.
"""

from typing import Any

import jax
import jax.numpy as jnp


def conv3x3(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
  """Stands in for `conv_general_dilated` in a plain 3x3 `nnx.Conv`.

  Args:
    x: `[n, height, width, in]`.
    kernel: `[3, 3, in, out]`.
    strides: must be 1.
    padding: must be 'SAME'.
    **options: what else `nnx.Conv` passes. Dilations and groups must be 1.

  Returns:
    `[n, height, width, out]`.
  """
  ones = {*strides, options.get('feature_group_count', 1)}
  ones.update(*(options.get(f'{s}hs_dilation') or () for s in 'lr'))
  if kernel.shape[:-2] != (3, 3) or padding != 'SAME' or ones != {1}:
    raise ValueError(
        "conv3x3 needs a 3x3 kernel, 'SAME' padding, and no strides, dilation "
        f'or groups; got kernel {kernel.shape}, strides {strides}, padding '
        f'{padding!r} and {options}.')
  n, height, width, channels = x.shape
  if channels == 1:
    y = _in_planes(x, kernel)
  elif height % 2:
    rows = [_shift(x, 1, by) for by in (1, 0, -1)]
    y = _times(jnp.concatenate(list(map(_widen, rows)), axis=-1), kernel)
  else:
    y = _winograd(x, kernel)
  return y.reshape(n, height, width, -1)


def _in_planes(x: jax.Array, kernel: jax.Array) -> jax.Array:
  """With one channel, nine shifted images are quicker to copy than patches."""
  _, height, width, _ = x.shape
  x = jnp.pad(x[..., 0], ((0, 0), (1, 1), (1, 1)))
  planes = jnp.stack(
      [x[:, i:i + height, j:j + width] for i in range(3) for j in range(3)])
  return planes.reshape(9, -1).T @ kernel.reshape(9, -1)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
  """F(2, 3) down the image: two output rows from four products, not six."""
  n, _, width, channels = x.shape
  pairs = x.reshape(n, -1, 2, width, channels)
  even, odd = _widen(pairs[:, :, 0]), _widen(pairs[:, :, 1])
  top, middle, bottom = kernel
  p = _times(_shift(odd, 1, 1) - odd, top)
  q = _times(even + odd, (top + middle + bottom) / 2)
  r = _times(odd - even, (top - middle + bottom) / 2)
  s = _times(even - _shift(even, 1, -1), bottom)
  return jnp.stack([p + q + r, q - r - s], axis=2)


def _widen(x: jax.Array) -> jax.Array:
  """Gives each pixel the channels of its left and right neighbours too."""
  return jnp.concatenate([_shift(x, 2, 1), x, _shift(x, 2, -1)], axis=-1)


def _shift(x: jax.Array, axis: int, by: int) -> jax.Array:
  """Like `jnp.roll`, but what comes in at the edge is zeros."""
  edges = [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
  return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)


def _times(patches: jax.Array, weights: jax.Array) -> jax.Array:
  """Multiplies each pixel's patch by the weights, in one matrix product."""
  *pixels, size = patches.shape
  # Their gradient is quicker this way round. The barrier keeps it so.
  rows = jax.lax.optimization_barrier(weights.reshape(size, -1).T)
  return jnp.inner(patches.reshape(-1, size), rows).reshape(*pixels, -1)


def avg_pool2x2(x: jax.Array) -> jax.Array:
  """Halves the height and width. Like the stock one, it drops an odd edge."""
  return _pool(x[:, :x.shape[1] // 2 * 2, :x.shape[2] // 2 * 2])


@jax.custom_vjp
def _pool(x: jax.Array) -> jax.Array:
  return _quarter(
      x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2])


def _pool_backward(_: None, grad: jax.Array) -> tuple[jax.Array]:
  """Its gradient is mere copying."""
  return (_quarter(grad).repeat(2, axis=1).repeat(2, axis=2),)


_pool.defvjp(lambda x: (_pool(x), None), _pool_backward)


def _quarter(x: jax.Array) -> jax.Array:
  """Returns `x / 4`, in a branch that keeps the code on its two sides apart.

  Otherwise XLA fuses them, reshapes and all, into one slow loop. On a CPU, a
  barrier alone doesn't stop that, but it does hide that the branch is certain.
  """
  always = jax.lax.optimization_barrier(True)
  return jax.lax.cond(always, lambda x: x / 4, jnp.zeros_like, x)
