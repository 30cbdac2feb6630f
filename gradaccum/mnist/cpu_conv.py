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
  x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))

  def slide(rows: list[jax.Array], weights: jax.Array) -> jax.Array:
    """Multiplies every patch, `len(rows)` high and 3 wide, by the weights."""
    patches = jnp.concatenate(
        [row[:, :, j:j + width] for row in rows for j in range(3)], axis=-1)
    size = patches.shape[-1]
    y = patches.reshape(-1, size) @ weights.reshape(size, -1)
    return y.reshape(*patches.shape[:-1], -1)

  if channels == 1 or height % 2:
    return slide([x[:, i:i + height] for i in range(3)], kernel)

  # Winograd's F(2, 3) down the image: two output rows from four products, not
  # six, and patches of 6 copies of the input, not 9.
  x = x.reshape(n, -1, 2, width + 2, channels)
  a, b, c, d = x[:, :-1, 0], x[:, :-1, 1], x[:, 1:, 0], x[:, 1:, 1]
  top, middle, bottom = kernel
  p = slide([a - c], top)
  q = slide([b + c], (top + middle + bottom) / 2)
  r = slide([c - b], (top - middle + bottom) / 2)
  s = slide([b - d], bottom)
  return jnp.stack([p + q + r, q - r - s], axis=2).reshape(n, height, width, -1)


def avg_pool2x2(x: jax.Array) -> jax.Array:
  """Halves the height and width. Like the stock one, it drops an odd edge."""
  return _pool(x[:, :x.shape[1] // 2 * 2, :x.shape[2] // 2 * 2])


@jax.custom_vjp
def _pool(x: jax.Array) -> jax.Array:
  return (x[:, ::2, ::2] + x[:, 1::2, ::2]
          + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4


def _pool_backward(_: None, grad: jax.Array) -> tuple[jax.Array]:
  """Its gradient is mere copying."""
  n, h, w, c = grad.shape
  wider = jnp.concatenate([grad / 4] * 2, axis=-1).reshape(n, h, -1)
  return (jnp.concatenate([wider] * 2, axis=-1).reshape(n, 2 * h, 2 * w, c),)


_pool.defvjp(lambda x: (_pool(x), None), _pool_backward)
