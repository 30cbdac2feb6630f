"""Loads a data set, and cuts it into superbatches and micro-batches."""

from collections.abc import Iterator
import dataclasses
import itertools
import math
import os
from pathlib import Path

import jax
import numpy as np

from support import downloads, files, formats, InputError, trees
from support.types import Batch, DataInfo, ImagesAndLabels

SAMPLE = Path(__file__).parent / 'support' / 'sample.npz'


@dataclasses.dataclass
class Split:
  """The training set, or the test set."""

  images: np.ndarray  # uint8, [examples, height, width, channels]
  labels: np.ndarray  # int32, [examples]

  def __len__(self) -> int:
    return len(self.labels)


def load(dataset: str | os.PathLike[str]) -> tuple[Split, Split]:
  """Returns the training set and the test set."""
  train_set, test_set = read(os.fspath(dataset))
  return to_split(*train_set), to_split(*test_set)


def read(dataset: str) -> tuple[ImagesAndLabels, ImagesAndLabels]:
  """Finds the data that `config.dataset` names."""
  # Our own names may have capitals, unless such a path exists. A folder whose
  # name is exactly one of ours must be written with `./`.
  name = dataset if os.path.exists(dataset) else dataset.lower()
  if name == 'sample':
    with np.load(SAMPLE) as sample:
      train_set = sample['x_train'], sample['y_train']
      test_set = sample['x_test'], sample['y_test']
    return train_set, test_set

  if name in downloads.CATALOGUE:
    return downloads.load(name)
  if name.startswith('tfds:'):
    return downloads.load_with_tfds(dataset[len('tfds:') :])
  if dataset and files.expand(dataset).exists():
    return formats.read(files.expand(dataset))

  raise InputError(
    f'dataset={dataset!r} is neither a path that exists nor '
    'one of sample, mnist, fashion_mnist, kmnist, tfds:NAME.'
  )


def to_split(images: np.ndarray, labels: np.ndarray) -> Split:
  if images.ndim == 3:  # Grey images get one channel.
    images = images[..., np.newaxis]
  return Split(images, labels.astype(np.int32))


def describe(train_set: Split, test_set: Split) -> DataInfo:
  """Returns what the model, and a resumed run, must know about the data."""
  image_shape = train_set.images.shape[1:]
  num_classes = 1 + int(max(train_set.labels.max(), test_set.labels.max()))
  if image_shape == (28, 28, 1):  # A small part of MNIST may lack the 9.
    num_classes = max(num_classes, 10)

  checksum = trees.checksum(
    [train_set.images, train_set.labels, test_set.images, test_set.labels]
  )
  return DataInfo(image_shape, num_classes, checksum)


def batches(
  split: Split,
  rows: int,
  seed: int | tuple[int, int] | None = None,
  start: int = 0,
) -> Iterator[Batch]:
  """Yields one epoch, in batches that all have the same shape.

  Args:
    split: The data.
    rows: The size of a batch.
    seed: Seeds the shuffle and the keys. With None, nothing is shuffled.
    start: How many batches to skip.
  """
  rng = np.random.default_rng(0 if seed is None else seed)
  order = np.arange(len(split))
  if seed is not None:
    order = rng.permutation(order)
  keys = rng.integers(2**32, size=(len(split), 2), dtype=np.uint32)

  for first in range(start * rows, len(split), rows):
    indices = order[first : first + rows]
    is_real = np.arange(rows) < len(indices)
    # Pad a short last batch, so that nothing compiles twice. Copies of a real
    # example are safe for any loss; zeros could give a NaN, as in log(0).
    indices = np.pad(indices, (0, rows - len(indices)), mode='edge')
    yield {
      'image': split.images[indices],
      'label': split.labels[indices],
      'mask': is_real,
      'key': keys[indices],
    }


def superbatches(
  split: Split, batch_size: int, seed: int, batches_to_skip: int
) -> Iterator[Batch]:
  """Yields epoch after epoch, each shuffled anew."""
  updates_per_epoch = math.ceil(len(split) / batch_size)
  first_epoch, start = divmod(batches_to_skip, updates_per_epoch)
  for epoch in itertools.count(first_epoch):
    yield from batches(split, batch_size, seed=(seed, epoch), start=start)
    start = 0


def one_example(split: Split) -> Batch:
  """Returns a batch of one, which shows the shapes and types of any batch."""
  return next(batches(split, rows=1))


def cut(superbatch: Batch, k: int) -> Batch:
  """Reshapes each array from [examples, ...] to [k, examples / k, ...]."""
  rows = len(superbatch['mask']) // k
  return jax.tree.map(lambda x: x.reshape(k, rows, *x.shape[1:]), superbatch)


def unstack(micro_batches: Batch) -> list[Batch]:
  """Returns what `cut` gave as a list of k micro-batches."""
  k = len(micro_batches['mask'])
  return [trees.row(micro_batches, index) for index in range(k)]


def over_devices(batch: Batch) -> Batch:
  """Shards the examples over the devices. XLA adds up their results."""
  if jax.device_count() == 1:
    return batch
  mesh = jax.sharding.Mesh(jax.devices(), 'devices')
  by_example = jax.NamedSharding(mesh, jax.P('devices'))
  return jax.lax.with_sharding_constraint(batch, by_example)


def one_devices_share(batch: Batch) -> Batch:
  """Returns the examples that `over_devices` gives to the first device."""
  rows = len(batch['mask']) // jax.device_count()
  return jax.tree.map(lambda x: x[:rows], batch)
