"""Two classifiers, from images of floats in [0, 1] to `[n, classes]` logits.

In training they also take `mask`, `[n]` and false for padding, which BatchNorm
must not see, and `keys`, `[n, 2]` uint32: each example's own dropout key.
"""

from functools import partial
import math
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp

from support import cpu_conv, InputError


class Norm(nnx.Module):
  """No normalisation, GroupNorm, or a BatchNorm that ignores padding."""

  def __init__(self, kind: str, features: int, rngs: nnx.Rngs) -> None:
    self.kind = kind
    if kind == 'group':
      self.group = nnx.GroupNorm(features, num_groups=8, rngs=rngs)
    elif kind == 'batch':
      self.batch = nnx.BatchNorm(  # The fast variance loses a digit.
        features, momentum=0.9, use_fast_variance=False, rngs=rngs
      )
    elif kind != 'none':
      raise InputError(f'norm={kind!r} must be none, group or batch.')

  def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if self.kind != 'batch':
      return self.group(x) if self.kind == 'group' else x
    mask = jnp.ones(len(x), bool) if mask is None else mask
    # Padding alone would give 0 / 0. So let it in, but keep the old averages.
    empty, mean, var = ~mask.any(), self.batch.mean[...], self.batch.var[...]
    x = self.batch(x, mask=jnp.expand_dims(mask | empty, range(1, x.ndim)))
    self.batch.mean[...] = jnp.where(empty, mean, self.batch.mean[...])
    self.batch.var[...] = jnp.where(empty, var, self.batch.var[...])
    return x


class Dropout(nnx.Module):
  """Dropout whose masks follow the examples, however the batch is split."""

  def __init__(self, rate: float) -> None:
    self.rate = rate
    self.deterministic = False  # `model.eval()` sets it.

  def __call__(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
    if self.deterministic or not self.rate:
      return x
    if keys is None:
      raise ValueError('Dropout needs `keys` to train; or call `model.eval()`.')
    keys = jax.random.wrap_key_data(keys, impl='threefry2x32')
    draws = jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(keys)
    return jnp.where(draws < 1 - self.rate, x / (1 - self.rate), 0)


class CNN(nnx.Module):
  """Its activations outweigh its weights, so accumulation saves memory."""

  def __init__(
    self,
    rngs: nnx.Rngs,
    norm: str = 'none',
    dropout_rate: float = 0.0,
    *,
    image_shape: tuple = (28, 28, 1),
    num_classes: int = 10,
  ) -> None:
    height, width, channels = image_shape
    if min(height, width) < 4:
      raise InputError('The CNN needs 4 x 4 pixels. Use model=mlp.')
    # BatchNorm would cancel a bias, and Adam blow up the rounding that is left.
    layer = partial(
      nnx.Conv,
      kernel_size=(3, 3),
      use_bias=norm != 'batch',
      conv_general_dilated=cpu_conv.conv,
      rngs=rngs,
    )
    self.conv1, self.norm1 = layer(channels, 32), Norm(norm, 32, rngs)
    self.conv2, self.norm2 = layer(32, 64), Norm(norm, 64, rngs)
    self.dense1 = nnx.Linear((height // 4) * (width // 4) * 64, 256, rngs=rngs)
    self.dropout = Dropout(dropout_rate)
    self.dense2 = nnx.Linear(256, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, mask: Any = None, keys: Any = None) -> Any:
    pool = cpu_conv.avg_pool2x2  # The shapes are MNIST's.
    x = pool(nnx.relu(self.norm1(self.conv1(x), mask)))  # [n, 14, 14, 32]
    x = pool(nnx.relu(self.norm2(self.conv2(x), mask)))  # [n, 7, 7, 64]
    x = nnx.relu(self.dense1(x.reshape(len(x), -1)))  # [n, 256]
    return self.dense2(self.dropout(x, keys))


class MLP(nnx.Module):
  """Its weights outweigh its activations, so accumulation costs memory."""

  def __init__(
    self,
    rngs: nnx.Rngs,
    norm: str = 'none',
    dropout_rate: float = 0.0,
    width: int = 2048,
    *,
    image_shape: tuple = (28, 28, 1),
    num_classes: int = 10,
  ) -> None:
    pixels = math.prod(image_shape)
    layer = partial(nnx.Linear, use_bias=norm != 'batch', rngs=rngs)
    self.dense0, self.norm0 = layer(pixels, width), Norm(norm, width, rngs)
    self.dense1, self.norm1 = layer(width, width), Norm(norm, width, rngs)
    self.dropout = Dropout(dropout_rate)
    self.dense2 = nnx.Linear(width, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, mask: Any = None, keys: Any = None) -> Any:
    x = nnx.relu(self.norm0(self.dense0(x.reshape(len(x), -1)), mask))
    x = nnx.relu(self.norm1(self.dense1(x), mask))
    return self.dense2(self.dropout(x, keys))
