"""Convolution and pooling for a CPU. Accelerators keep the stock operations.

Inside `lax.scan`, XLA's CPU back end runs the gradient of a stock convolution
many times slower than outside. Matrix products don't suffer from that, so we
build the convolution from them. Images are `[n, height, width, channels]`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp

_HEIGHT_AXIS = 1
_WIDTH_AXIS = 2


def conv(
  x: jax.Array,
  kernel: jax.Array,
  strides: Sequence[int],
  padding: str | Sequence[tuple[int, int]],
  **options: Any,  # Whatever else `conv_general_dilated` takes.
) -> jax.Array:
  """Stands in for `conv_general_dilated`, and is quick for a plain 3 x 3."""
  channels = x.shape[-1]
  steps = [*strides, *options['lhs_dilation'], *options['rhs_dilation']]
  is_plain = (
    kernel.shape[:-1] == (3, 3, channels)
    and padding == 'SAME'
    and all(step == 1 for step in steps)
  )
  if not is_plain or jax.default_backend() != 'cpu':
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
  if channels == 1:
    return _conv_of_one_channel(x, kernel)
  return _winograd_conv(x, kernel)


def _conv_of_one_channel(x: jax.Array, kernel: jax.Array) -> jax.Array:
  """Multiplies nine shifted copies of the images by the nine weights."""
  n, height, width, _ = x.shape
  padded = jnp.pad(x[..., 0], ((0, 0), (1, 1), (1, 1)))
  shifted = []
  for top in range(3):
    for left in range(3):
      shifted.append(padded[:, top : top + height, left : left + width])

  patches = jnp.stack(shifted).reshape(9, -1).T  # [pixels, 9]
  output = patches @ kernel.reshape(9, -1)  # [pixels, features]
  return output.reshape(n, height, width, -1)


def _winograd_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
  """Winograd's F(2, 3): two rows of output from four products, not six."""
  n, height, width, channels = x.shape
  extra_rows = height % 2  # The height must be even.
  x = jnp.pad(x, ((0, 0), (0, extra_rows), (0, 0), (0, 0)))
  pairs_of_rows = x.reshape(n, -1, 2, width, channels)

  # Two rows of output depend on these four rows of input.
  upper = _with_neighbours(pairs_of_rows[:, :, 0])
  lower = _with_neighbours(pairs_of_rows[:, :, 1])
  above = _shift(lower, _HEIGHT_AXIS, by=1)
  below = _shift(upper, _HEIGHT_AXIS, by=-1)

  top, middle, bottom = kernel
  first = _multiply(above - lower, top)
  second = _multiply(upper + lower, (top + middle + bottom) / 2)
  third = _multiply(lower - upper, (top - middle + bottom) / 2)
  fourth = _multiply(upper - below, bottom)

  upper_output = first + second + third
  lower_output = second - third - fourth
  output = jnp.stack([upper_output, lower_output], axis=2)
  return output.reshape(n, -1, width, output.shape[-1])[:, :height]


def _with_neighbours(x: jax.Array) -> jax.Array:
  """Gives each pixel the channels of those to its left and right too."""
  left = _shift(x, _WIDTH_AXIS, by=1)
  right = _shift(x, _WIDTH_AXIS, by=-1)
  return jnp.concatenate([left, x, right], axis=-1)


def _shift(x: jax.Array, axis: int, by: int) -> jax.Array:
  """Like `jnp.roll`, but what comes in at the edge is zeros."""
  padding = [(0, 0, 0)] * x.ndim  # Before, after and between the elements.
  padding[axis] = (by, -by, 0)
  return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


def _multiply(patches: jax.Array, weights: jax.Array) -> jax.Array:
  """Multiplies each pixel's patch by one row of the kernel."""
  *pixel_axes, patch_size = patches.shape
  # The gradient is quicker for transposed weights. The barrier keeps them so.
  transposed = jax.lax.optimization_barrier(weights.reshape(patch_size, -1).T)
  products = jnp.inner(patches.reshape(-1, patch_size), transposed)
  return products.reshape(*pixel_axes, -1)


def avg_pool2x2(x: jax.Array) -> jax.Array:
  """Averages each square of four pixels. An odd last row or column is lost."""
  if jax.default_backend() != 'cpu':
    return nnx.avg_pool(x, window_shape=(2, 2), strides=(2, 2))
  _, height, width, _ = x.shape
  return _pool(x[:, : height - height % 2, : width - width % 2])


@jax.custom_gradient
def _pool(x: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
  """Returns the averages, and how to take their gradient by mere copying."""

  def backward(grad: jax.Array) -> jax.Array:
    return _quarter(grad).repeat(2, _HEIGHT_AXIS).repeat(2, _WIDTH_AXIS)

  sums = x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]
  return _quarter(sums), backward


def _quarter(x: jax.Array) -> jax.Array:
  """Returns x / 4.

  The condition is always true, but XLA can't tell. That keeps it from fusing
  the work before and after the division into one slow loop.
  """
  always = jax.lax.optimization_barrier(True)
  return jax.lax.cond(always, lambda x: x / 4, jnp.zeros_like, x)
