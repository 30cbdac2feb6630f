"""Prints the peaks of docs/memory.md, for an H100 and a CPU. Runs no step.

python -m benchmarks.memory
"""

from collections.abc import Callable
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from benchmarks import gpt2
from benchmarks import steps
from benchmarks.steps import ADAMW
from benchmarks.steps import scan
import gradaccum
from gradaccum.measure import memory, tables
import models

SGD = optax.sgd(0.1, 0.9)


class Deep(nnx.Module):
  """Sixteen residual blocks over an image's rows, scanned as in an LLM."""

  def __init__(self, remat: bool) -> None:
    self.remat, self.kernels = remat, nnx.Param(jnp.zeros((16, 2, 28, 112)))

  def __call__(self, x: jax.Array) -> jax.Array:
    def block(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, None]:
      return x + nnx.gelu(x @ kernel[0]) @ kernel[1].T, None

    body = jax.checkpoint(block) if self.remat else block
    return jax.lax.scan(body, x[..., 0], self.kernels[...])[0].mean(1)[:, :10]


def outside_the_scan(model: Any, batch: tuple) -> Any:
  def loss(model: Any) -> jax.Array:
    batches = jax.tree.map(lambda x: x.reshape(32, -1, *x.shape[1:]), batch)
    return jax.lax.map(lambda x: steps.loss_fn(model, x)[0], batches).sum()

  return nnx.grad(loss)(model)


def language_model(
  device: str, wrap: Callable, donate: bool, chunked: bool = False
) -> float:
  """Returns the peak in MiB of the step that docs/memory.md writes out."""

  def loss_fn(model: gpt2.GPT2, tokens: jax.Array) -> jax.Array:
    def losses(pair: tuple) -> jax.Array:
      return optax.softmax_cross_entropy_with_integer_labels(
        model.embed.attend(pair[0]), pair[1]
      )

    hidden, labels = model(tokens[:, :-1]), tokens[:, 1:]
    if not chunked:
      return losses((hidden, labels)).mean()
    chunks = hidden.reshape(-1, 128, 768), labels.reshape(-1, 128)
    return jax.lax.map(jax.checkpoint(losses), chunks).mean()

  def step(model: Any, optimizer: Any, tokens: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss_fn)(model, tokens))

  def create() -> tuple:
    model = gpt2.GPT2(nnx.Rngs(0))
    return model, nnx.Optimizer(model, wrap(ADAMW, 8), wrt=nnx.Param)

  return (
    gradaccum.footprint(
      nnx.jit(step, donate_argnums=(0, 1) if donate else ()),
      *nnx.eval_shape(create),
      jax.ShapeDtypeStruct((8, 257), 'int32'),
      gpu=None if device == 'cpu' else device,
    ).peak
    / memory.MIB
  )


def show(title: str, size: Callable, rows: dict[str, tuple]) -> None:
  devices = steps.devices('h100')
  print(
    '\n'
    + tables.grid(
      [
        [title, *devices],
        *(
          [name, *(f'{size(x, *how):,.2f}' for x in devices)]
          for name, how in rows.items()
        ),
      ]
    ),
    flush=True,
  )


def main() -> None:
  print(f"XLA's estimates, with JAX {jax.__version__}")
  theirs, ours = optax.MultiSteps, gradaccum.MultiSteps
  net, row = gpt2.small(512, 8, 4), steps.text(1, 32)
  show(
    'a transformer, in copies of the weights',
    steps.copies,
    {
      'no accumulation': (net, row, ADAMW),
      'optax.MultiSteps, not donated': (
        net,
        row,
        theirs(ADAMW, 8),
        steps.whole,
        False,
      ),
      'optax.MultiSteps': (net, row, theirs(ADAMW, 8)),
      'gradaccum.MultiSteps': (net, row, ours(ADAMW, 8)),
      'value_and_grad': (net, steps.text(8, 32), ADAMW, scan(8)),
    },
  )

  show(
    "distilgpt2's sizes, in MiB",
    language_model,
    {
      'as it is': (theirs, False),
      'donated': (theirs, True),
      'and the loss in chunks': (theirs, True, True),
      'and gradaccum.MultiSteps': (ours, True, True),
    },
  )

  cnn, mlp = models.CNN(nnx.Rngs(0)), models.MLP(nnx.Rngs(0))
  many, few = steps.images(1024), steps.images(256)
  show(
    'remedies, in MiB',
    steps.peak,
    {
      'CNN, k = 1': (cnn, many, SGD),
      'k = 8': (cnn, many, SGD, scan(8)),
      'k = 32': (cnn, many, SGD, scan(32)),
      'k = 32, gradient outside the scan': (cnn, many, SGD, outside_the_scan),
      'MLP, k = 1': (mlp, few, ADAMW),
      'MLP, k = 8': (mlp, few, ADAMW, scan(8)),
      'with momentum': (mlp, few, SGD, scan(8)),
      'with Adafactor': (mlp, few, optax.adafactor(1e-3), scan(8)),
      '16 blocks, k = 8': (Deep(False), many, SGD, scan(8)),
      'with remat': (Deep(True), many, SGD, scan(8)),
    },
  )


if __name__ == '__main__':
  main()
