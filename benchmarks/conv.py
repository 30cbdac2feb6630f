"""A convolution's gradient in a scan, against the same in a Python loop.

python -m benchmarks.conv
"""

from collections.abc import Callable
import functools
import random
import time
from typing import NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import pairs
from benchmarks import steps
import gradaccum
from gradaccum.measure import tables

K = 4
MICRO_BATCH_SIZE = 8
CHANNELS = 32
ROUNDS = 9


class Kind(NamedTuple):
  """The size of an example, without its channels, and `nnx.Conv`'s options."""

  example_size: tuple[int, ...]
  kernel_size: tuple[int, ...]
  strides: int = 1
  dilation: int = 1
  groups: int = 1


KINDS = {
  '1-D, strided and dilated': Kind((512,), (5,), strides=2, dilation=2),
  '2-D, 3 x 3': Kind((14, 14), (3, 3)),
  '2-D, 5 x 5, strided': Kind((16, 16), (5, 5), strides=2),
  '2-D, in 4 groups': Kind((14, 14), (3, 3), groups=4),
  '2-D, depthwise': Kind((14, 14), (3, 3), groups=CHANNELS),
  '3-D': Kind((4, 6, 6), (3, 3, 3)),
}


def create_model(kind: Kind, conv: Callable[..., jax.Array]) -> nnx.Module:
  """Two layers, since the first needs no gradient for its input."""
  layer = functools.partial(
    nnx.Conv,
    in_features=CHANNELS,
    out_features=CHANNELS,
    kernel_size=kind.kernel_size,
    strides=kind.strides,
    kernel_dilation=kind.dilation,
    feature_group_count=kind.groups,
    conv_general_dilated=conv,
    rngs=nnx.Rngs(0),
  )
  return nnx.Sequential(layer(), nnx.relu, layer())


def summed_loss(model: steps.Model, inputs: jax.Array) -> jax.Array:
  return (model(inputs) ** 2).sum()


def loss_fn(
  model: steps.Model, inputs: jax.Array
) -> tuple[jax.Array, int, tuple[()]]:
  return summed_loss(model, inputs), len(inputs), ()


@jax.jit
def add_gradient(
  accumulator: optax.Updates, model: nnx.Module, inputs: jax.Array
) -> optax.Updates:
  return optax.tree.add(accumulator, jax.grad(summed_loss)(model, inputs))


def python_loop(
  model: nnx.Module, micro_batches: list[jax.Array]
) -> optax.Updates:
  accumulator = optax.tree.zeros_like(model)
  for inputs in micro_batches:
    accumulator = add_gradient(accumulator, model, inputs)
  return accumulator


def race(kind: Kind) -> dict[str, list[float]]:
  """Returns the seconds that the loop and the two scans took in each round."""
  shape = (K * MICRO_BATCH_SIZE, *kind.example_size, CHANNELS)
  inputs = jax.random.normal(jax.random.key(0), shape)
  stock = create_model(kind, jax.lax.conv_general_dilated)
  quick = create_model(kind, gradaccum.quick_conv)
  scan = jax.jit(gradaccum.value_and_grad(loss_fn, K))
  runs = {
    'loop': functools.partial(python_loop, stock, jnp.split(inputs, K)),
    'stock': functools.partial(scan, stock, inputs),
    'quick': functools.partial(scan, quick, inputs),
  }
  for run in runs.values():  # The first call compiles.
    jax.block_until_ready(run())

  seconds: dict[str, list[float]] = {name: [] for name in runs}
  for round_number in range(ROUNDS):
    order = random.Random(round_number).sample(list(runs), len(runs))
    for name in order:
      start = time.perf_counter()
      jax.block_until_ready(runs[name]())
      seconds[name].append(time.perf_counter() - start)
  return seconds


def main() -> None:
  print(pairs.machine())
  print(
    'Time over that of a Python loop of stock convolutions; '
    f'k = {K}; {ROUNDS} rounds'
  )
  table = [['', 'loop, ms', 'scan, stock', 'scan, quick_conv']]
  for name, kind in KINDS.items():
    seconds = race(kind)
    loop_ms = f'{1000 * np.median(seconds["loop"]):.1f}'
    stock_ratio = pairs.ratio(seconds['stock'], seconds['loop'])
    quick_ratio = pairs.ratio(seconds['quick'], seconds['loop'])
    table.append([name, loop_ms, stock_ratio, quick_ratio])
  print(tables.grid(table))


if __name__ == '__main__':
  main()
