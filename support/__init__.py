"""What a run needs besides the lesson. Nothing here is about accumulation."""

import json
import os
from pathlib import Path
import sys
from typing import Any

import jax
from tqdm import tqdm

# On a CPU, older JAX (such as Colab's) can multiply by outdated weights. This
# turns the faulty code off, provided that JAX has not computed anything yet.
if jax.__version_info__ < (0, 8, 3):
  flags = os.environ.get('XLA_FLAGS', '')
  os.environ['XLA_FLAGS'] = f'--xla_cpu_use_xnnpack=false {flags}'


class InputError(ValueError):
  """The config, data or workdir is wrong. The message says how to mend it."""


def say(text: str) -> None:
  try:
    if not jax.process_index():  # The first host speaks for all.
      tqdm.write(text)
      sys.stdout.flush()
  except BrokenPipeError:  # Ctrl-C ends a `| tee` before the run has saved.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def write(path: Path, body: Any) -> None:
  """Writes bytes, or else JSON. A kill can't leave half of the file."""
  path.parent.mkdir(parents=True, exist_ok=True)
  with path.with_name(f'.{path.name}.partial').open('wb') as file:
    file.write(
      body
      if isinstance(body, bytes)
      else json.dumps(body, indent=2, default=str)
      .replace('": NaN', '": null')
      .encode()
    )
    file.flush()
    os.fsync(file.fileno())
  os.replace(file.name, path)


def named(tree: Any) -> dict[str, Any]:
  """Returns the leaves by their paths, such as `dense2.bias`."""
  value = jax.tree_util.GetAttrKey('value')  # That of an `nnx.Variable`.
  return {
    jax.tree_util.keystr(
      tuple(key for key in path if key != value), simple=True, separator='.'
    ): x
    for path, x in jax.tree.leaves_with_path(tree)
  }


def nbytes(tree: Any) -> int:
  return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
