"""Loads a data set, and cuts it into batches."""

from collections.abc import Iterator
import dataclasses
import itertools
import math
import os
import pathlib
from typing import Any

from ml_collections import ConfigDict
import numpy as np

from gradaccum.errors import InputError
from gradaccum.errors import suggest
from gradaccum.mnist import download
from gradaccum.mnist import formats

NAMES = ('sample', 'mnist', 'fashion_mnist', 'kmnist')
SAMPLE = pathlib.Path(__file__).with_name('sample.npz')

# image: uint8 [n, height, width, channels]; label: int32 [n]; mask: bool [n],
# false for padding; key: uint32 [n, 2], each example's own dropout key.
Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Split:
  """Training or test examples. Pixels are uint8, to save memory."""

  images: np.ndarray
  labels: np.ndarray

  def __len__(self) -> int:
    return len(self.labels)


def load(dataset: str) -> tuple[Split, Split]:
  """Returns the training and test splits of one of `NAMES`, or of a path."""
  path = pathlib.Path(os.path.expanduser(dataset))
  if dataset == 'sample':
    arrays = formats.read_npz(SAMPLE)
  elif dataset in NAMES:
    files = download.fetch(dataset)
    arrays = {
        name: formats.read_idx(files[file])
        for name, stem in formats.NAMES.items()
        for file in files if file.startswith(stem)}
  elif dataset and os.path.isdir(path):
    arrays = formats.read_folder(path)
  elif os.path.isfile(path):
    arrays = formats.read_npz(path)
  else:
    raise InputError(
        f'dataset={dataset!r} is neither a path that exists nor one of '
        f'{", ".join(NAMES)}.{suggest(dataset, NAMES)}')
  arrays = formats.standardise(arrays, dataset)
  return (Split(arrays['x_train'], arrays['y_train']),
          Split(arrays['x_test'], arrays['y_test']))


def describe(dataset: str) -> str:
  """Says where `load(dataset)` takes its data from."""
  if dataset not in NAMES:
    return f'The data is in {os.path.abspath(os.path.expanduser(dataset))}.'

  source = ('the bundled sample of MNIST' if dataset == 'sample' else
            f'the published {dataset}, cached in {download.cache()}')
  text = f'The data is {source}.'
  if os.path.exists(dataset):
    text += f' To use your own ./{dataset}, set dataset=./{dataset}.'
  return text


def batches(split: Split, rows: int, seed: Any = None) -> Iterator[Batch]:
  """Yields each example once, shuffled if there is a seed; pads the last batch.

  Padding keeps every batch the same shape, so nothing compiles twice.
  """
  rng = np.random.default_rng(0 if seed is None else seed)
  order = np.arange(len(split)) if seed is None else rng.permutation(len(split))
  keys = rng.integers(2**32, size=(len(split), 2), dtype=np.uint32)
  for start in range(0, len(split), rows):
    chosen = order[start:start + rows]
    batch = {
        'image': split.images[chosen], 'label': split.labels[chosen],
        'mask': np.ones(len(chosen), bool), 'key': keys[chosen]}
    yield {
        name: np.concatenate(
            [x, np.zeros((rows - len(x), *x.shape[1:]), x.dtype)])
        for name, x in batch.items()}


@dataclasses.dataclass(frozen=True)
class Timetable:
  """How a training set of `examples` falls into updates, which count from 1."""

  config: ConfigDict
  examples: int

  @property
  def per_epoch(self) -> int:
    return math.ceil(self.examples / self.config.batch_size)

  @property
  def total(self) -> int:
    return self.config.num_epochs * self.per_epoch

  @property
  def last(self) -> int:
    """The update after which the run stops."""
    limit = self.config.max_updates
    return min(self.total, limit) if limit >= 0 else self.total

  def examples_before(self, update: int) -> int:
    epoch, done = divmod(update - 1, self.per_epoch)
    return epoch * self.examples + done * self.config.batch_size

  def is_traced(self, update: int) -> bool:
    """True for updates 1, 1 + trace_every, ... and the first epoch's last."""
    every = self.config.trace_every
    return every > 0 and ((update - 1) % every == 0 or update == self.per_epoch)

  def is_printed(self, update: int) -> bool:
    """True for the first update, and the first of a short superbatch."""
    short = self.examples % self.config.batch_size != 0
    return update == 1 or (update == self.per_epoch and short)


def rest_of_epoch(
    split: Split, config: ConfigDict, updates: int
) -> Iterator[Batch]:
  """Yields the superbatches that follow `updates` updates, to the epoch's end.

  The shuffle depends on the seed and the epoch alone, so a run can resume.
  """
  epoch, done = divmod(updates, Timetable(config, len(split)).per_epoch)
  shuffled = batches(split, config.batch_size, seed=(config.seed, epoch))
  return itertools.islice(shuffled, done, None)


def blank_batch(rows: int, image_shape: tuple = (28, 28, 1)) -> Batch:
  """Returns a batch of the right shapes and types, to compile with."""
  one = Split(np.zeros((1, *image_shape), np.uint8), np.zeros(1, np.int32))
  return {
      name: np.broadcast_to(x, (rows, *x.shape[1:]))
      for name, x in next(batches(one, 1)).items()}
