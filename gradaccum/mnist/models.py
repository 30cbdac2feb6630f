"""Two classifiers, from images of floats in [0, 1] to `[n, classes]` logits.

In training they also take `mask`, `[n]` and false for padding, which BatchNorm
must not see, and `keys`, `[n, 2]` uint32: each example's own dropout key.
"""

from collections.abc import Callable, Iterator
import contextlib
import functools
import math

from flax import nnx
import jax
import jax.numpy as jnp

from gradaccum.conv import quick_conv
from gradaccum.errors import choose
from gradaccum.errors import InputError
from gradaccum.mnist import cpu_conv


@contextlib.contextmanager
def _unoptimised() -> Iterator[None]:
  """Weights are drawn once, and optimising that code would take seconds."""
  flag = 'jax_disable_most_optimizations'
  before = jax.config.values[flag]
  jax.config.update(flag, True)
  try:
    yield
  finally:
    jax.config.update(flag, before)


class Norm(nnx.Module):
  """No normalisation, GroupNorm, or a BatchNorm that ignores padding."""

  def __init__(self, kind: str, features: int, rngs: nnx.Rngs) -> None:
    self.kind = choose(
        {'norm': kind}, 'norm', none='none', group='group', batch='batch')
    if kind == 'group':
      self.group = nnx.GroupNorm(features, num_groups=8, rngs=rngs)
    elif kind == 'batch':
      self.batch = nnx.BatchNorm(  # The fast variance loses a digit.
          features, momentum=0.9, use_fast_variance=False, rngs=rngs)

  def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    if self.kind == 'group':
      return self.group(x)
    if self.kind == 'batch':
      if mask is not None:
        mask = jnp.expand_dims(mask, range(1, x.ndim))
      return self.batch(x, mask=mask)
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
    keep = jax.vmap(
        lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:])
    )(jax.random.wrap_key_data(keys, impl='threefry2x32'))
    return jnp.where(keep, x / (1 - self.rate), 0)


class CNN(nnx.Module):
  """Activations outweigh its parameters, so accumulation saves memory."""

  @_unoptimised()
  def __init__(
      self, rngs: nnx.Rngs, norm: str = 'none', dropout_rate: float = 0.0,
      *, image_shape: tuple = (28, 28, 1), num_classes: int = 10,
  ) -> None:
    height, width, channels = image_shape
    if min(height, width) < 4:
      raise InputError(f'Images of {image_shape} are too small for the CNN, '
                       'which needs 4 x 4 pixels. Use model=mlp.')
    cpu = jax.default_backend() == 'cpu'
    conv = cpu_conv.conv3x3 if cpu else jax.lax.conv_general_dilated
    self.pool: Callable = cpu_conv.avg_pool2x2 if cpu else _avg_pool2x2
    # BatchNorm would cancel a bias, and Adam blow up the rounding that is left.
    layer = functools.partial(
        nnx.Conv, kernel_size=(3, 3), use_bias=norm != 'batch',
        conv_general_dilated=conv, rngs=rngs)
    self.conv1, self.norm1 = layer(channels, 32), Norm(norm, 32, rngs)
    self.conv2, self.norm2 = layer(32, 64), Norm(norm, 64, rngs)
    self.dense1 = nnx.Linear((height // 4) * (width // 4) * 64, 256, rngs=rngs)
    self.dropout = Dropout(dropout_rate)
    self.dense2 = nnx.Linear(256, num_classes, rngs=rngs)

  def __call__(
      self, x: jax.Array, mask: jax.Array | None = None,
      keys: jax.Array | None = None,
  ) -> jax.Array:
    # The shapes are MNIST's.
    x = self.pool(nnx.relu(self.norm1(self.conv1(x), mask)))  # [n, 14, 14, 32]
    x = self.pool(nnx.relu(self.norm2(self.conv2(x), mask)))  # [n, 7, 7, 64]
    x = nnx.relu(self.dense1(x.reshape(len(x), -1)))  # [n, 256]
    return self.dense2(self.dropout(x, keys))


class MLP(nnx.Module):
  """Parameters outweigh its activations, so accumulation costs memory."""

  @_unoptimised()
  def __init__(
      self, rngs: nnx.Rngs, norm: str = 'none', dropout_rate: float = 0.0,
      width: int = 2048, *, image_shape: tuple = (28, 28, 1),
      num_classes: int = 10,
  ) -> None:
    pixels = math.prod(image_shape)
    layer = functools.partial(nnx.Linear, use_bias=norm != 'batch', rngs=rngs)
    self.dense0, self.norm0 = layer(pixels, width), Norm(norm, width, rngs)
    self.dense1, self.norm1 = layer(width, width), Norm(norm, width, rngs)
    self.dropout = Dropout(dropout_rate)
    self.dense2 = nnx.Linear(width, num_classes, rngs=rngs)

  def __call__(
      self, x: jax.Array, mask: jax.Array | None = None,
      keys: jax.Array | None = None,
  ) -> jax.Array:
    x = nnx.relu(self.norm0(self.dense0(x.reshape(len(x), -1)), mask))
    x = nnx.relu(self.norm1(self.dense1(x), mask))
    return self.dense2(self.dropout(x, keys))


def use_quick_conv(model: nnx.Module) -> None:
  """Gives any model's stock `nnx.Conv` layers `quick_conv`."""
  for _, node in nnx.iter_graph(model):
    if (isinstance(node, nnx.Conv)
        and node.conv_general_dilated is jax.lax.conv_general_dilated):
      node.conv_general_dilated = quick_conv


def _avg_pool2x2(x: jax.Array) -> jax.Array:
  return nnx.avg_pool(x, (2, 2), (2, 2))
