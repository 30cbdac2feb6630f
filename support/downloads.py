"""Downloads MNIST and its kin, into the cache that TensorFlow Datasets uses."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import files, formats, InputError
from support.types import ImagesAndLabels

_RETRIES = 2


class File(NamedTuple):
  name: str
  size: int
  sha256: str


class Source(NamedTuple):
  url: str  # Of the folder that has the four files.
  train_images: File
  train_labels: File
  test_images: File
  test_labels: File


# The addresses, sizes and hashes that TensorFlow Datasets lists.
CATALOGUE = {
  'mnist': Source(
    url='https://storage.googleapis.com/cvdf-datasets/mnist/',
    train_images=File(
      'train-images-idx3-ubyte.gz',
      9_912_422,
      '440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609',
    ),
    train_labels=File(
      'train-labels-idx1-ubyte.gz',
      28_881,
      '3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c',
    ),
    test_images=File(
      't10k-images-idx3-ubyte.gz',
      1_648_877,
      '8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6',
    ),
    test_labels=File(
      't10k-labels-idx1-ubyte.gz',
      4_542,
      'f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6',
    ),
  ),
  'fashion_mnist': Source(
    url='http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/',
    train_images=File(
      'train-images-idx3-ubyte.gz',
      26_421_880,
      '3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84',
    ),
    train_labels=File(
      'train-labels-idx1-ubyte.gz',
      29_515,
      'a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845',
    ),
    test_images=File(
      't10k-images-idx3-ubyte.gz',
      4_422_102,
      '346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073',
    ),
    test_labels=File(
      't10k-labels-idx1-ubyte.gz',
      5_148,
      '67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5',
    ),
  ),
  'kmnist': Source(
    url='http://codh.rois.ac.jp/kmnist/dataset/kmnist/',
    train_images=File(
      'train-images-idx3-ubyte.gz',
      18_165_135,
      '51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4',
    ),
    train_labels=File(
      'train-labels-idx1-ubyte.gz',
      29_497,
      'e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17',
    ),
    test_images=File(
      't10k-images-idx3-ubyte.gz',
      3_041_136,
      'edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5',
    ),
    test_labels=File(
      't10k-labels-idx1-ubyte.gz',
      5_120,
      '20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c',
    ),
  ),
}


def load(dataset: str) -> tuple[ImagesAndLabels, ImagesAndLabels]:
  """Returns the training and the test set of one of `CATALOGUE`."""
  source = CATALOGUE[dataset]

  def read(file: File) -> np.ndarray:
    path = _find(dataset, file) or _download(dataset, file)
    return formats.read_idx(path)

  train_set = read(source.train_images), read(source.train_labels)
  test_set = read(source.test_images), read(source.test_labels)
  return train_set, test_set


def _cache() -> Path:
  root = os.environ.get('TFDS_DATA_DIR') or '~/tensorflow_datasets'
  return files.expand(root) / 'downloads'


def _own_folder(dataset: str) -> Path:
  """Returns where we download to, and where users may put the files by hand."""
  return _cache() / 'manual' / dataset


def _find(dataset: str, file: File) -> Path | None:
  """Looks for the file under any name, since TFDS renames its downloads."""
  for folder in _own_folder(dataset), _cache() / dataset, _cache():
    for path in folder.glob('*.gz'):
      with contextlib.suppress(OSError):  # It may be another user's.
        # Other data sets lie here too. The size spares us reading those.
        if path.stat().st_size != file.size:
          continue
        if hashlib.sha256(path.read_bytes()).hexdigest() == file.sha256:
          return path
  return None


def _download(dataset: str, file: File) -> Path:
  import pooch  # Only here, because importing it can warn in a notebook.

  # A name of our own, so that we never overwrite a file that a user put there.
  local_name = f'{file.sha256[:8]}-{file.name}'
  downloader = pooch.create(
    path=_own_folder(dataset),
    base_url='',
    registry={local_name: file.sha256},
    urls={local_name: CATALOGUE[dataset].url + file.name},
    retry_if_failed=_RETRIES,
  )
  try:
    return Path(downloader.fetch(local_name, progressbar=True))
  except (OSError, ValueError) as error:
    raise InputError(
      f'Cannot get {dataset}: {error}\nPut its four .gz files in '
      f'{_own_folder(dataset)}, or use dataset=sample.'
    ) from error


def load_with_tfds(name: str) -> tuple[ImagesAndLabels, ImagesAndLabels]:
  """Loads an image classification set through TensorFlow Datasets."""
  try:
    import tensorflow as tf
    import tensorflow_datasets as tfds
  except Exception as error:  # Mismatched versions fail in many ways.
    raise InputError(
      f'Cannot import TensorFlow Datasets: {error}\n'
      'It needs `pip install -r requirements-tfds.txt`.'
    ) from error

  tf.config.set_visible_devices([], 'GPU')  # It would take JAX's memory.
  try:
    splits = tfds.as_numpy(tfds.load(name, batch_size=-1, as_supervised=True))
    train_set = splits['train']
    test_set = splits.get('test') or splits['validation']
    for images, labels in train_set, test_set:
      _require_labelled_images(images, labels)
  except Exception as error:  # Each data set has a loader of its own.
    first_line = str(error).partition('\n')[0]  # A list of all sets may follow.
    kind = type(error).__name__
    raise InputError(
      f'Cannot load tfds:{name}. {kind}: {first_line}'
    ) from error
  return train_set, test_set


def _require_labelled_images(images: np.ndarray, labels: np.ndarray) -> None:
  has_images = images.dtype == np.uint8 and images.ndim == 4
  has_classes = labels.dtype.kind == 'i' and labels.ndim == 1
  if not (has_images and has_classes and labels.min() >= 0):
    raise ValueError('it is not a set of images with a class each')
