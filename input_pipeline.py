"""Loads a data set, and cuts it into superbatches and micro-batches."""

from collections.abc import Iterator
import dataclasses
import gzip
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from support import InputError, settings

SAMPLE = Path(__file__).parent / 'support' / 'sample.npz'
Batch = dict[str, Any]  # Arrays whose first axis runs over the examples.


@dataclasses.dataclass
class Split:
  images: np.ndarray  # uint8, [examples, height, width, channels]
  labels: np.ndarray  # int32, [examples]

  def __len__(self) -> int:
    return len(self.labels)


def load(dataset: str) -> tuple[Split, ...]:
  """Returns the training and the test split."""
  name = str(dataset) if os.path.exists(dataset) else dataset.lower()
  if name == 'sample':
    with np.load(SAMPLE) as file:
      pairs = [(file[f'x_{x}'], file[f'y_{x}']) for x in ('train', 'test')]
  elif name in ('mnist', 'fashion_mnist', 'kmnist'):
    pairs = download(name)
  elif name.startswith('tfds:'):
    pairs = from_tfds(dataset.removeprefix('tfds:'))
  elif dataset and Path(dataset).expanduser().exists():
    pairs = settings.toolkit('formats').read(dataset, InputError)
  else:
    raise InputError(
      f'dataset={dataset!r} is neither a path that exists nor '
      'one of sample, mnist, fashion_mnist, kmnist, tfds:NAME.'
    )
  return tuple(
    Split(x.reshape(*x.shape[:3], -1), y.astype(np.int32)) for x, y in pairs
  )


def shapes(splits: tuple[Split, ...]) -> dict[str, Any]:
  """Returns what `train.create_model` must know about the data."""
  shape = splits[0].images.shape[1:]
  least = 10 if shape == (28, 28, 1) else 1  # A part of MNIST may lack the 9.
  classes = max(least, *(1 + int(split.labels.max()) for split in splits))
  return {'image_shape': shape, 'num_classes': classes}


def batches(
  split: Split, rows: int, seed: Any = None, start: int = 0
) -> Iterator[Batch]:
  """Yields an epoch from batch `start` on, shuffled if there is a seed."""
  rng = np.random.default_rng(0 if seed is None else seed)
  order = np.arange(len(split)) if seed is None else rng.permutation(len(split))
  keys = rng.integers(2**32, size=(len(split), 2), dtype=np.uint32)
  for first in range(start * rows, len(split), rows):
    chosen = order[first : first + rows]
    batch = {
      'image': split.images[chosen],
      'label': split.labels[chosen],
      'mask': np.ones(len(chosen), bool),
      'key': keys[chosen],
    }
    # Zeros pad the last batch to the usual shape, so nothing compiles twice.
    yield {
      name: np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))
      for name, x in batch.items()
    }


def cut(superbatch: Batch, k: int) -> Batch:
  """Reshapes each array from [examples, ...] to [k, examples / k, ...]."""
  rows = len(superbatch['mask']) // k
  return jax.tree.map(lambda x: x.reshape(k, rows, *x.shape[1:]), superbatch)


def unstack(micro_batches: Batch) -> list[Batch]:
  """Returns what `cut` gave as a list of k micro-batches."""
  return [
    {name: x[i] for name, x in micro_batches.items()}
    for i in range(len(micro_batches['mask']))
  ]


def over_devices(batch: Batch) -> Batch:
  """Deals the examples out to the devices. XLA adds up their results."""
  mesh = jax.sharding.Mesh(jax.devices(), 'devices')
  return (
    batch
    if mesh.size == 1
    else jax.lax.with_sharding_constraint(
      batch, jax.NamedSharding(mesh, jax.P('devices'))
    )
  )


def download(name: str) -> list[tuple]:
  """Reads MNIST or one of its kin, from the cache that TFDS uses too."""
  import pooch  # Only here, because it can warn in a notebook.

  root = os.environ.get('TFDS_DATA_DIR') or '~/tensorflow_datasets'
  cache, arrays = Path(root, 'downloads').expanduser(), []
  folder = cache / 'manual' / name
  files = [x for y in (folder, cache / name, cache) for x in y.glob('*.gz')]
  found = {pooch.file_hash(file): file for file in files}
  catalogue = np.loadtxt(SAMPLE.with_name('catalogue.txt'), str)
  for _, sha256, url in catalogue[catalogue[:, 0] == name]:
    try:
      file = found.get(sha256) or pooch.retrieve(url, sha256, path=folder)
    except (OSError, ValueError) as error:
      raise InputError(
        f'Cannot get {name}: {error}\nPut its four .gz files in '
        f'{folder}, or use dataset=sample.'
      ) from error
    body = gzip.decompress(Path(file).read_bytes())
    shape = np.frombuffer(body, '>u4', count=body[3], offset=4)  # The header.
    arrays.append(np.ndarray(shape, np.uint8, body, 4 + shape.nbytes))
  return [(arrays[2], arrays[3]), (arrays[0], arrays[1])]


def from_tfds(name: str) -> list[tuple]:
  """Loads an image classification set through TensorFlow Datasets."""
  try:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    tf.config.set_visible_devices([], 'GPU')  # It would take JAX's memory.
    splits = tfds.as_numpy(tfds.load(name, batch_size=-1, as_supervised=True))
    pairs = [splits['train'], splits.get('test') or splits['validation']]
    if not all(
      x.dtype == np.uint8
      and x.ndim == 4
      and y.ndim == 1
      and y.dtype.kind == 'i'
      and y.min() >= 0
      for x, y in pairs
    ):
      raise ValueError('it is not a set of images with a class each')
  except Exception as error:  # Mismatched versions fail in many ways.
    raise InputError(
      f'Cannot load tfds:{name}: {error!r:.300}\nTFDS needs `pip'
      ' install -r requirements-tfds.txt`.'
    ) from error
  return pairs
