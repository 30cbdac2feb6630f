"""Prints the compiled peaks that docs/memory.md quotes. Runs no model.

  python -m benchmarks.memory
"""

from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import optax

import gradaccum
from gradaccum.measure import memory
from gradaccum.measure import sizing
from gradaccum.measure import tables
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import sizes
import train

ROWS = 32
CNN = nnx.eval_shape(lambda: models.CNN(nnx.Rngs(0)))
MLP = nnx.eval_shape(lambda: models.MLP(nnx.Rngs(0)))
SGD, ADAM = optax.sgd(0.1, 0.9), optax.adam(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), ADAM)


class Rematerialised(models.CNN):
  """Computes each block's activations again for the backward pass."""

  def __call__(self, x: jax.Array, *_: Any) -> jax.Array:  # type: ignore[override]
    for conv in self.conv1, self.conv2:
      x = jax.checkpoint(lambda f, x: self.pool(nnx.relu(f(x))))(conv, x)
    return self.dense2(nnx.relu(self.dense1(x.reshape(len(x), -1))))


class Deep(nnx.Module):
  """Sixteen residual blocks over an image's rows, scanned as in an LLM."""

  def __init__(self, remat: bool) -> None:
    self.remat, self.kernels = remat, nnx.Param(jnp.zeros((16, 2, 28, 112)))

  def __call__(self, x: jax.Array, *_: Any) -> jax.Array:
    def block(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, None]:
      return x + nnx.gelu(x @ kernel[0]) @ kernel[1].T, None

    body = jax.checkpoint(block) if self.remat else block
    return jax.lax.scan(body, x[..., 0], self.kernels[...])[0].mean(1)[:, :10]


def ours(
    model: Any, tx: Any, rows: int, k: int, name: str = 'scan',
    donate: bool = True,
) -> Any:
  """The peak of one of train.py's steps."""
  update, tx = train.strategies(tx, k)[name]
  if not donate:  # Only the outermost `jit` has a say.
    update = nnx.jit(update, static_argnums=(3, 4))
  optimizer = sizing.abstract_optimizer(model, tx)
  batch = data.blank_batch(rows)
  return sizes.of_update(update, model, optimizer, batch, k)[0].peak


def plain(
    model: Any, tx: Any, donate: bool, k: int = 1, rows: int = ROWS
) -> Any:
  """An ordinary training call. With k > 1, its loss holds a scan."""

  def loss(model: Any, batch: data.Batch) -> jax.Array:
    if k == 1:
      return train.loss_fn(model, batch)[0] / rows
    batches = jax.tree.map(lambda x: x.reshape(k, rows, *x.shape[1:]), batch)
    losses = jax.lax.map(lambda b: train.loss_fn(model, b)[0], batches)
    return losses.mean() / rows

  def update(carry: Any, batch: data.Batch) -> Any:
    model, opt_state = carry
    grads = jax.grad(loss)(model, batch)
    change, opt_state = tx.update(grads, opt_state, model)
    return optax.apply_updates(model, change), opt_state

  return memory.peak_of(
      jax.jit(update, donate_argnums=(0,) if donate else ()),
      (model, jax.eval_shape(tx.init, model)), data.blank_batch(k * rows))


def main() -> None:
  print(f'JAX {jax.__version__} on {jax.default_backend()}\n\nCNN, batch 1,024')
  print(tables.grid([
      ['k', 'none', 'loop', 'multisteps', 'scan', 'gradient outside the scan'],
      *([k, *(tables.mib(ours(CNN, SGD, 1024, k, name))
              for name in ('none', 'loop', 'multisteps', 'scan')),
         tables.mib(plain(CNN, SGD, True, k, 1024 // k))] for k in (8, 32))]))

  size = memory.nbytes(MLP)
  print(f'\nMLP, micro-batch {ROWS}, in copies of its {tables.mib(size)}')
  columns = []
  for tx in CLIPPED, ADAM:
    for donate in True, False:
      columns.append({
          'no accumulation': plain(MLP, tx, donate),
          **{f'optax.MultiSteps, k = {k}': plain(
              MLP, optax.MultiSteps(tx, k), donate) for k in (1, 8)},
          'gradaccum.MultiSteps, k = 8': plain(
              MLP, gradaccum.MultiSteps(tx, 8), donate),
          'our scan, k = 8': ours(MLP, tx, 8 * ROWS, 8, donate=donate)})
  print(tables.grid([
      ['', 'clip + Adam', 'not donated', 'Adam alone', 'not donated'],
      *([name, *(f'{column[name] / size:.1f}' for column in columns)]
        for name in columns[0])]))

  remat = nnx.eval_shape(lambda: Rematerialised(nnx.Rngs(0)))
  scan, cnn = ours(MLP, ADAM, 256, 8), ours(CNN, SGD, 1024, 8)
  remedies = {
      'k = 8 to 16 (CNN)': (cnn, ours(CNN, SGD, 1024, 16)),
      'k = 8 to 16 (MLP)': (scan, ours(MLP, ADAM, 256, 16)),
      'rematerialise (CNN)': (cnn, ours(remat, SGD, 1024, 8)),
      'rematerialise (16 scanned blocks)': (
          ours(Deep(False), SGD, 1024, 8), ours(Deep(True), SGD, 1024, 8)),
      'Adam to momentum (MLP)': (scan, ours(MLP, SGD, 256, 8)),
      'Adam to Adafactor (MLP)': (scan, ours(MLP, optax.adafactor(1), 256, 8))}
  print('\n' + tables.grid([
      ['remedy', 'before', 'after', 'saving'],
      *([name, tables.mib(old), tables.mib(new), f'{1 - new / old:.0%}']
        for name, (old, new) in remedies.items())]))


if __name__ == '__main__':
  main()
