"""Two classifiers, from images of floats in [0, 1] to `[n, classes]` logits.

In training they take two more arguments:

  mask: `[n]`, false for padding, which BatchNorm must not see.
  keys: `[n, 2]` uint32, each example's own random key for dropout.
"""

import functools
import math

from flax import nnx
import jax
import jax.numpy as jnp

from support import cpu_conv, InputError


class CNN(nnx.Module):
  """Its activations take more memory than its weights: accumulation helps."""

  def __init__(
    self,
    rngs: nnx.Rngs,
    norm: str = 'none',
    dropout_rate: float = 0.0,
    *,
    image_shape: tuple[int, ...] = (28, 28, 1),
    num_classes: int = 10,
  ) -> None:
    height, width, channels = image_shape
    if min(height, width) < 4:
      raise InputError('The CNN needs 4 x 4 pixels. Use model=mlp.')

    conv = functools.partial(
      nnx.Conv,
      kernel_size=(3, 3),
      use_bias=norm != 'batch',  # BatchNorm would cancel a bias.
      conv_general_dilated=cpu_conv.conv,  # Faster on a CPU.
      rngs=rngs,
    )
    self.conv1 = conv(channels, 32)
    self.norm1 = Norm(norm, 32, rngs)
    self.conv2 = conv(32, 64)
    self.norm2 = Norm(norm, 64, rngs)

    pixels_after_pooling = (height // 4) * (width // 4)
    self.dense1 = nnx.Linear(pixels_after_pooling * 64, 256, rngs=rngs)
    self.dropout = Dropout(dropout_rate)
    self.dense2 = nnx.Linear(256, num_classes, rngs=rngs)

  def __call__(
    self,
    x: jax.Array,  # [n, 28, 28, 1], for MNIST.
    mask: jax.Array | None = None,
    keys: jax.Array | None = None,
  ) -> jax.Array:
    x = nnx.relu(self.norm1(self.conv1(x), mask))
    x = cpu_conv.avg_pool2x2(x)  # [n, 14, 14, 32]
    x = nnx.relu(self.norm2(self.conv2(x), mask))
    x = cpu_conv.avg_pool2x2(x)  # [n, 7, 7, 64]
    x = x.reshape(len(x), -1)  # [n, 3136]
    x = nnx.relu(self.dense1(x))  # [n, 256]
    x = self.dropout(x, keys)
    return self.dense2(x)  # [n, 10]


class MLP(nnx.Module):
  """Its weights take more memory than its activations: accumulation hurts."""

  def __init__(
    self,
    rngs: nnx.Rngs,
    norm: str = 'none',
    dropout_rate: float = 0.0,
    width: int = 2048,
    *,
    image_shape: tuple[int, ...] = (28, 28, 1),
    num_classes: int = 10,
  ) -> None:
    pixels = math.prod(image_shape)
    use_bias = norm != 'batch'  # BatchNorm would cancel a bias.
    self.dense0 = nnx.Linear(pixels, width, use_bias=use_bias, rngs=rngs)
    self.norm0 = Norm(norm, width, rngs)
    self.dense1 = nnx.Linear(width, width, use_bias=use_bias, rngs=rngs)
    self.norm1 = Norm(norm, width, rngs)
    self.dropout = Dropout(dropout_rate)
    self.dense2 = nnx.Linear(width, num_classes, rngs=rngs)

  def __call__(
    self,
    x: jax.Array,  # [n, 28, 28, 1], for MNIST.
    mask: jax.Array | None = None,
    keys: jax.Array | None = None,
  ) -> jax.Array:
    x = x.reshape(len(x), -1)  # [n, 784]
    x = nnx.relu(self.norm0(self.dense0(x), mask))  # [n, width]
    x = nnx.relu(self.norm1(self.dense1(x), mask))  # [n, width]
    x = self.dropout(x, keys)
    return self.dense2(x)  # [n, 10]


class Norm(nnx.Module):
  """No normalisation, GroupNorm, or a BatchNorm that ignores padding."""

  def __init__(self, kind: str, features: int, rngs: nnx.Rngs) -> None:
    self.kind = kind
    if kind == 'group':
      self.group = nnx.GroupNorm(features, num_groups=8, rngs=rngs)
    elif kind == 'batch':
      self.batch = nnx.BatchNorm(
        features,
        momentum=0.9,
        use_fast_variance=False,  # The fast one is less precise.
        rngs=rngs,
      )
    elif kind != 'none':
      raise InputError(f'norm={kind!r} must be none, group or batch.')

  def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if self.kind == 'group':
      return self.group(x)
    if self.kind == 'batch':
      return self._batch_norm(x, mask)
    return x

  def _batch_norm(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None:
      return self.batch(x)

    # With no real example, the statistics would be 0 / 0. In that case, let
    # the padding in, and then put the old running averages back.
    is_empty = ~mask.any()
    old_mean = self.batch.mean[...]
    old_var = self.batch.var[...]
    mask = jnp.expand_dims(mask | is_empty, range(1, x.ndim))  # [n, 1, ..., 1]
    x = self.batch(x, mask=mask)
    self.batch.mean[...] = jnp.where(is_empty, old_mean, self.batch.mean[...])
    self.batch.var[...] = jnp.where(is_empty, old_var, self.batch.var[...])
    return x


class Dropout(nnx.Module):
  """Dropout with a key for each example, so that it doesn't depend on k."""

  def __init__(self, rate: float) -> None:
    self.rate = rate
    self.deterministic = False  # `model.eval()` sets it.

  def __call__(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
    if self.deterministic or self.rate == 0:
      return x
    if keys is None:
      raise ValueError('Dropout needs `keys` to train; or call `model.eval()`.')

    def draw_for_one_example(key_data: jax.Array) -> jax.Array:
      key = jax.random.wrap_key_data(key_data, impl='threefry2x32')
      return jax.random.uniform(key, x.shape[1:])

    keep_rate = 1 - self.rate
    is_kept = jax.vmap(draw_for_one_example)(keys) < keep_rate
    return jnp.where(is_kept, x / keep_rate, 0)
