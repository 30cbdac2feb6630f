"""A convolution's gradient in a scan, against the same in a Python loop.

python -m benchmarks.conv
"""

from collections.abc import Callable
import functools
import random
import time
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import pairs
import gradaccum

K, ROWS, CHANNELS, ROUNDS = 4, 8, 32, 9

# Each has the size of an example, and the options of `nnx.Conv`.
KINDS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
  '1-D, strided and dilated': (
    (512,),
    {'kernel_size': (5,), 'strides': 2, 'kernel_dilation': 2},
  ),
  '2-D, 3 x 3': ((14, 14), {'kernel_size': (3, 3)}),
  '2-D, 5 x 5, strided': ((16, 16), {'kernel_size': (5, 5), 'strides': 2}),
  '2-D, in 4 groups': (
    (14, 14),
    {'kernel_size': (3, 3), 'feature_group_count': 4},
  ),
  '2-D, depthwise': (
    (14, 14),
    {'kernel_size': (3, 3), 'feature_group_count': CHANNELS},
  ),
  '3-D': ((4, 6, 6), {'kernel_size': (3, 3, 3)}),
}


def create(conv: Callable, options: dict[str, Any]) -> nnx.Module:
  """Two layers, since the first needs no gradient for its input."""
  layer = functools.partial(
    nnx.Conv,
    CHANNELS,
    CHANNELS,
    conv_general_dilated=conv,
    rngs=nnx.Rngs(0),
    **options,
  )
  return nnx.Sequential(layer(), nnx.relu, layer())


def loss_fn(model: Any, x: jax.Array) -> tuple:
  return (model(x) ** 2).sum(), len(x), ()


@jax.jit
def add_gradient(total: Any, model: Any, x: jax.Array) -> Any:
  grads = jax.grad(lambda model: loss_fn(model, x)[0])(model)
  return optax.tree.add(total, grads)


def python_loop(model: Any, batches: list[jax.Array]) -> Any:
  total = optax.tree.zeros_like(model)
  for x in batches:
    total = add_gradient(total, model, x)
  return total


def compare(size: tuple[int, ...], options: dict[str, Any]) -> list[str]:
  """Returns each scan's time over that of the Python loop."""
  x = jax.random.normal(jax.random.key(0), (K * ROWS, *size, CHANNELS))
  stock = create(jax.lax.conv_general_dilated, options)
  quick = create(gradaccum.quick_conv, options)
  scan = jax.jit(gradaccum.value_and_grad(loss_fn, K))
  runs: dict[str, Callable] = {
    'loop': functools.partial(python_loop, stock, jnp.split(x, K)),
    'stock': functools.partial(scan, stock, x),
    'quick': functools.partial(scan, quick, x),
  }
  for run in runs.values():
    jax.block_until_ready(run())

  seconds: dict[str, list[float]] = {name: [] for name in runs}
  for i in range(ROUNDS):
    for name in random.Random(i).sample(list(runs), len(runs)):
      start = time.perf_counter()
      jax.block_until_ready(runs[name]())
      seconds[name].append(time.perf_counter() - start)

  return [
    f'{1000 * np.median(seconds["loop"]):.1f}',
    pairs.ratio(seconds['stock'], seconds['loop']),
    pairs.ratio(seconds['quick'], seconds['loop']),
  ]


def main() -> None:
  print(
    f'{pairs.machine()}\nTime over that of a Python loop of stock '
    f'convolutions; k = {K}; {ROUNDS} rounds'
  )
  row = '{:26}{:10}{:26}{}'.format
  print(row('', 'loop, ms', 'scan, stock', 'scan, quick_conv'))
  for name, (size, options) in KINDS.items():
    print(row(name, *compare(size, options)))


if __name__ == '__main__':
  main()
