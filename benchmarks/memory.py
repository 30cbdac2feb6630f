"""Prints the figures of docs/memory.md. The worked example is read from there.

python -m benchmarks.memory [--only=multisteps|example|gradients|weights]
"""

import argparse
from collections.abc import Callable, Mapping
import math
import pathlib
import re
import types
from typing import Any

from flax import nnx
import jax
from jax.extend import core
import numpy as np
import optax

from benchmarks import gpt2
from benchmarks import steps
from benchmarks.steps import ADAMW
import gradaccum
from gradaccum.core import jaxprs
from gradaccum.measure import memory, tables

PAGE = pathlib.Path(__file__).parents[1] / 'docs' / 'memory.md'


# The worked example.


def replace(source: str, old: str, new: str) -> str:
  if source.count(old) != 1:
    raise ValueError(f'{PAGE.name} must have this exactly once: {old!r}')
  return source.replace(old, new)


def programs() -> dict[str, str]:
  """Returns the page's program at first, and after each heading's diff."""
  page = PAGE.read_text()
  source = re.findall(r'```python\n(.*?)```', page, re.DOTALL)[0]
  sources = {'At first': source}
  for section in page.split('\n### ')[1:]:
    heading = section.partition('\n')[0]
    for diff in re.findall(r'```diff\n(.*?)```', section, re.DOTALL):
      lines = diff.splitlines(keepends=True)
      old = ''.join(line[1:] for line in lines if not line.startswith('+'))
      new = ''.join(line[1:] for line in lines if not line.startswith('-'))
      source = replace(source, old, new)
      sources[heading] = source
  return sources


def variations() -> dict[str, str]:
  """Returns the other programs whose peaks the page gives."""
  _, _, split, recomputed, chunked, half_precision = programs().values()
  return {
    'A Python loop over blocks': with_list_of_blocks(split),
    'The loop, recomputed': with_list_of_blocks(recomputed),
    'bfloat16': replace(half_precision, 'float16', 'bfloat16'),
    'k = 1, recomputed': replace(recomputed, 'k=4', 'k=1'),
    'k = 1, recomputed and in chunks': replace(chunked, 'k=4', 'k=1'),
  }


def with_list_of_blocks(source: str) -> str:
  """Replaces the scan over stacked blocks by a Python loop over a list."""
  stack = 'jax.tree.map(lambda *weights: jnp.stack(weights), *blocks)'
  source = replace(source, stack, 'nnx.List(blocks)')
  scan = (
    'x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)'
  )
  return replace(source, scan, 'for block in self.blocks: x = block(x)')


def run(source: str) -> types.ModuleType:
  program = types.ModuleType('example')
  exec(source, vars(program))
  return program


def peak_mib(program: types.ModuleType, device: str) -> float:
  inputs = program.model, program.optimizer, program.superbatch
  gpu = None if device == 'cpu' else device
  peak = memory.peak_of(program.step, *inputs, gpu=gpu)
  return (peak or math.nan) / memory.MIB


def arithmetic(program: types.ModuleType) -> int:
  """Returns the multiplications in one update's matrix products."""
  inputs = program.model, program.optimizer, program.superbatch
  return multiplications(jax.make_jaxpr(program.step)(*inputs).jaxpr)


def multiplications(jaxpr: core.Jaxpr) -> int:
  """XLA's own count would take the body of a loop only once."""
  total = 0
  for equation in jaxpr.eqns:
    if equation.primitive.name == 'dot_general':
      (summed_axes, _), _ = equation.params['dimension_numbers']
      left: Any = equation.invars[0].aval  # JAX's type for these has no shape.
      product: Any = equation.outvars[0].aval
      terms = math.prod(left.shape[axis] for axis in summed_axes)
      total += terms * product.size
    turns = equation.params.get('length', 1)  # Only a scan has a length.
    for body in jaxprs.bodies(equation):
      total += turns * multiplications(body)
  return total


def gradient(program: types.ModuleType) -> list[jax.Array]:
  """Returns what the step applies, for four sequences of unequal lengths."""
  length = program.LENGTH
  rng = np.random.default_rng(0)
  tokens = rng.integers(program.VOCABULARY, size=(4, length + 1))
  lengths = [length, length // 2, length // 4, 1]
  superbatch = {
    'tokens': tokens[:, :-1],
    'labels': tokens[:, 1:],
    'mask': np.greater.outer(lengths, range(length)),
  }

  # After one update, `optax.trace` holds the gradient itself.
  model = program.Transformer(nnx.Rngs(0))
  optimizer = nnx.Optimizer(model, optax.trace(decay=0), wrt=nnx.Param)
  program.step(model, optimizer, superbatch)
  return jax.tree.leaves(optimizer.opt_state.trace)


def difference(grads: list[jax.Array], reference: list[jax.Array]) -> float:
  """Returns the norm of their difference, over the reference's norm."""
  error = optax.tree.norm(optax.tree.sub(grads, reference))
  return float(error / optax.tree.norm(reference))


def show_example() -> None:
  devices = steps.devices('t4')
  examples = {
    name: run(source) for name, source in (programs() | variations()).items()
  }
  at_first = arithmetic(examples['At first'])
  rows = [['the worked example, in MiB', *devices, 'arithmetic']]
  for name, program in examples.items():
    peaks = [f'{peak_mib(program, device):,.0f}' for device in devices]
    rows.append([name, *peaks, f'{arithmetic(program) / at_first:.2f}'])
  print(tables.grid(rows))


def show_gradients() -> None:
  sources = programs() | {'bfloat16': variations()['bfloat16']}
  reference = gradient(run(sources.pop('At first')))
  rows = [['the worked example', 'difference in the gradient']]
  for name, source in sources.items():
    rows.append([name, f'{difference(gradient(run(source)), reference):.0e}'])
  print(tables.grid(rows))


# The other tables.


def show(
  title: str, gpu: str, sizes: Mapping[str, Callable[[str], float]]
) -> None:
  """Prints a row for each function, which sizes a step for a device."""
  devices = steps.devices(gpu)
  rows = [[title, *devices]]
  for name, size in sizes.items():
    rows.append([name, *(f'{size(device):,.2f}' for device in devices)])
  print(tables.grid(rows), flush=True)


def show_multisteps() -> None:
  model = gpt2.small(width=512, heads=8, depth=4)
  batch = steps.text(rows=1, length=32)

  def copies(
    tx: optax.GradientTransformation, donate: bool
  ) -> Callable[[str], float]:
    return lambda device: steps.copies(device, model, batch, tx, donate=donate)

  clipped_adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-4))
  for name, tx in ('AdamW', ADAMW), ('clipping and Adam', clipped_adam):
    sizes = {
      'no wrapper, not donated': copies(tx, False),
      'optax.MultiSteps, k = 1, not donated': copies(
        optax.MultiSteps(tx, 1), False
      ),
      'no wrapper': copies(tx, True),
      'optax.MultiSteps, k = 1': copies(optax.MultiSteps(tx, 1), True),
      'optax.MultiSteps, k = 8': copies(optax.MultiSteps(tx, 8), True),
      'gradaccum.MultiSteps, k = 8': copies(gradaccum.MultiSteps(tx, 8), True),
    }
    show(f'{name}, in copies of the weights', 'h100', sizes)


def show_weights() -> None:
  def loss_fn(
    model: gpt2.GPT2, tokens: jax.Array
  ) -> tuple[jax.Array, int, None]:
    logits = model.embed.attend(model(tokens[:, :-1]))
    losses = optax.softmax_cross_entropy_with_integer_labels(
      logits, tokens[:, 1:]
    )
    return losses.sum(), losses.size, None

  def peak(tx: optax.GradientTransformation, k: int) -> Callable[[str], float]:
    def create() -> tuple[gpt2.GPT2, nnx.Optimizer]:
      model = gpt2.GPT2(nnx.Rngs(0))
      return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(
      model: gpt2.GPT2, optimizer: nnx.Optimizer, tokens: jax.Array
    ) -> None:
      _, grads = gradaccum.value_and_grad(loss_fn, k)(model, tokens)
      optimizer.update(model, grads)

    def size(device: str) -> float:
      tokens = jax.ShapeDtypeStruct((4, 33), 'int32')
      gpu = None if device == 'cpu' else device
      report = gradaccum.footprint(
        step, *nnx.eval_shape(create), tokens, gpu=gpu
      )
      return report.peak / memory.MIB

    return size

  sizes = {
    'AdamW, k = 1': peak(ADAMW, 1),
    'AdamW, k = 4': peak(ADAMW, 4),
    'momentum, k = 1': peak(optax.sgd(0.1, momentum=0.9), 1),
    'Adafactor, k = 1': peak(optax.adafactor(1e-3), 1),
  }
  show("distilgpt2's sizes, in MiB", 't4', sizes)


def main() -> None:
  sections = {
    'multisteps': show_multisteps,
    'example': show_example,
    'gradients': show_gradients,
    'weights': show_weights,
  }
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', choices=sections)
  only = parser.parse_args().only

  print(f"Peaks are XLA's estimates, with JAX {jax.__version__}")
  for name, show_section in sections.items():
    if only in (None, name):
      print(flush=True)
      show_section()


if __name__ == '__main__':
  main()
