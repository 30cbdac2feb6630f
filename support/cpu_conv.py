"""Convolution and pooling for a CPU. Accelerators keep the stock operations.

Inside `lax.scan`, XLA's CPU back end runs the gradient of a stock convolution
many times slower than outside. Matrix products have no such cliff.
"""

from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp


def conv(
  x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
  """Stands in for `conv_general_dilated`, and is quick for a plain 3x3."""
  steps = {*strides, *options['lhs_dilation'], *options['rhs_dilation']}
  plain = kernel.shape[:-1] == (3, 3, x.shape[-1]) and padding == 'SAME'
  if not (plain and steps == {1} and jax.default_backend() == 'cpu'):
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

  n, height, width, channels = x.shape
  if channels == 1:  # Nine shifted images are quicker to copy than patches.
    x = jnp.pad(x[..., 0], ((0, 0), (1, 1), (1, 1)))
    nine = [
      x[:, i : i + height, j : j + width] for i in range(3) for j in range(3)
    ]
    y = jnp.stack(nine).reshape(9, -1).T @ kernel.reshape(9, -1)
    return y.reshape(n, height, width, -1)

  # Winograd's F(2, 3): two rows of output from four products, not six.
  x = jnp.pad(x, ((0, 0), (0, height % 2), (0, 0), (0, 0)))
  pairs = x.reshape(n, -1, 2, width, channels)
  even, odd = (
    jnp.concatenate([_shift(x, 2, 1), x, _shift(x, 2, -1)], -1)
    for x in (pairs[:, :, 0], pairs[:, :, 1])
  )
  top, middle, bottom = kernel
  p = _times(_shift(odd, 1, 1) - odd, top)
  q = _times(even + odd, (top + middle + bottom) / 2)
  r = _times(odd - even, (top - middle + bottom) / 2)
  s = _times(even - _shift(even, 1, -1), bottom)
  y = jnp.stack([p + q + r, q - r - s], axis=2)
  return y.reshape(*x.shape[:3], -1)[:, :height]


def _shift(x: jax.Array, axis: int, by: int) -> jax.Array:
  """Like `jnp.roll`, but what comes in at the edge is zeros."""
  edges = [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
  return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)


def _times(patches: jax.Array, weights: jax.Array) -> jax.Array:
  *pixels, size = patches.shape
  # Their gradient is quicker this way round. The barrier keeps it so.
  rows = jax.lax.optimization_barrier(weights.reshape(size, -1).T)
  return jnp.inner(patches.reshape(-1, size), rows).reshape(*pixels, -1)


def avg_pool2x2(x: jax.Array) -> jax.Array:
  if jax.default_backend() != 'cpu':
    return nnx.avg_pool(x, (2, 2), (2, 2))
  return _pool(x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2])


@jax.custom_gradient  # The gradient, returned second, is mere copying.
def _pool(x: jax.Array) -> Any:
  sums = x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]
  return _quarter(sums), lambda grad: _quarter(grad).repeat(2, 1).repeat(2, 2)


def _quarter(x: jax.Array) -> jax.Array:
  """Divides in a branch, or XLA fuses its two sides into one slow loop."""
  always = jax.lax.optimization_barrier(True)  # XLA can't see that it is true.
  return jax.lax.cond(always, lambda x: x / 4, jnp.zeros_like, x)
