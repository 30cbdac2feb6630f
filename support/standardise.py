"""Brings a user's images and labels into one form, or says why it can't."""

import math

import numpy as np

from support import console, InputError
from support.types import ImagesAndLabels, NamedArrays

# Keras's name for each array, and how its IDX file's name starts.
PARTS = {
  'x_train': 'train-images',
  'y_train': 'train-labels',
  'x_test': 't10k-images',
  'y_test': 't10k-labels',
}
_MOST_CLASSES = 100_000
_DARK_BELOW = 64  # A quarter of white. scikit-learn's digits reach 16.


def standardise(
  arrays: NamedArrays, source: str
) -> tuple[ImagesAndLabels, ImagesAndLabels]:
  """Returns uint8 `[n, height, width, channels]` images and int32 labels."""
  names = {part: f'{source}: {part} ({stem})' for part, stem in PARTS.items()}
  for part, array in arrays.items():
    if array.dtype.kind not in 'buif':  # Boolean, unsigned, integer or float.
      raise InputError(
        f'{names[part]} holds {array.dtype} values, not numbers.'
      )

  splits = []
  scales = set()
  for images_part, labels_part in ('x_train', 'y_train'), ('x_test', 'y_test'):
    images = _with_channels_last(arrays[images_part], names[images_part])
    scale = _scale_to_255(images, names[images_part])
    if images.dtype != np.uint8 or scale != 1:
      images = np.rint(images.astype(np.float32) * scale).astype(np.uint8)
    if images.any():  # Black images fit either range.
      scales.add(scale)

    labels = _to_classes(arrays[labels_part], names[labels_part])
    if len(images) != len(labels):
      raise InputError(
        f'{source}: {images_part} has {len(images)} images but {labels_part} '
        f'has {len(labels)} labels. Give each image one label.'
      )
    splits.append((images, labels))

  if len(scales) > 1:
    raise InputError(
      f'{source}: one of x_train and x_test has pixels in 0..1, '
      'the other in 0..255. Scale them alike.'
    )
  train_set, test_set = splits
  _require_learnable(train_set, test_set, source)
  _warn_if_dim(train_set[0], arrays['x_train'], source)
  return train_set, test_set


def _with_channels_last(images: np.ndarray, name: str) -> np.ndarray:
  """Returns the images as `[n, height, width, channels]`."""
  shape = [length for length in images.shape[1:] if length != 1]
  if len(shape) == 1:  # Flat images, which we can restore if they are square.
    side = math.isqrt(shape[0])
    if side * side == shape[0]:
      shape = [side, side]
  if len(shape) == 2:  # Grey images get one channel.
    shape.append(1)
  if len(shape) != 3 or images.size == 0:
    raise InputError(
      f'{name} has shape {images.shape}. It needs one or more images, as '
      '[n, height, width] or [n, height, width, channels].'
    )

  images = images.reshape(len(images), *shape)
  has_channels_first = shape[0] <= 4 and shape[2] > 4  # As in PyTorch.
  return np.moveaxis(images, 1, 3) if has_channels_first else images


def _scale_to_255(images: np.ndarray, name: str) -> int:
  """Returns what to multiply the pixels by: 255 if they are in 0..1, or 1."""
  if not np.isfinite(images).all():
    raise InputError(f'{name} has NaN or infinite pixels. Drop those images.')
  low = float(images.min())
  high = float(images.max())

  # The margins of 0.5 allow for rounding: 1.0000001 still means 0..1.
  scale = 255 if high * 255 < 255.5 else 1
  is_out_of_range = low * scale <= -0.5 or high >= 255.5
  # Fractions up to 1.3, say, would be almost black if taken for 0..255.
  is_just_above_1 = scale == 1 and high < 16 and (images % 1).any()
  if is_out_of_range or is_just_above_1:
    raise InputError(
      f'{name} has pixels from {low:g} to {high:g}. Scale them to 0..1 or '
      '0..255.'
    )
  if 0 < high * scale < 1.5:
    raise InputError(
      f'{name} has no pixel above {high:.2g}, so its images would be black. '
      'Were they divided by 255 twice? Scale them to 0..1 or 0..255.'
    )
  return scale


def _to_classes(labels: np.ndarray, name: str) -> np.ndarray:
  """Returns a class for each example, from a list, a column or one-hot rows."""
  if labels.ndim == 2 and labels.shape[1] == 1:
    labels = labels[:, 0]
  elif labels.ndim == 2 and _is_one_hot(labels):
    labels = labels.argmax(axis=1)
  if labels.ndim != 1:
    raise InputError(
      f'{name} has shape {labels.shape}. Labels must be a list, a '
      'column, or one-hot rows with a single 1 each.'
    )

  wrong_labels = labels[~np.isin(labels, range(_MOST_CLASSES))]
  if wrong_labels.size:
    raise InputError(
      f'{name} has the label {wrong_labels[0]}, out of range. Labels '
      f'must be whole numbers from 0 to {_MOST_CLASSES - 1:,}.'
    )
  return labels.astype(np.int32)


def _is_one_hot(rows: np.ndarray) -> bool:
  is_binary = np.isin(rows, (0, 1)).all()
  return bool(rows.size and is_binary and (rows.sum(axis=1) == 1).all())


def _require_learnable(
  train_set: ImagesAndLabels, test_set: ImagesAndLabels, source: str
) -> None:
  train_images, train_labels = train_set
  test_images, _ = test_set
  if train_images.shape[1:] != test_images.shape[1:]:
    raise InputError(
      f'{source}: the images of x_train are {train_images.shape[1:]}, but '
      f'those of x_test are {test_images.shape[1:]}. Resize them alike.'
    )

  classes = np.unique(train_labels)
  if len(classes) == 1:
    raise InputError(
      f'{source}: every training label is {classes[0]}, so there is nothing '
      'to learn. If the data came from a table, the labels were probably '
      'taken from the wrong column: some tables have them last. If it is '
      'sorted by label, shuffle it before you split it.'
    )


def _warn_if_dim(
  images: np.ndarray, as_stored: np.ndarray, source: str
) -> None:
  brightest = images.max()
  if brightest < _DARK_BELOW:
    console.say(
      f'The pixels of {source} go from {as_stored.min():g} to only '
      f'{as_stored.max():g}, which is {brightest / 255:.0%} of '
      'white. Images so dim train badly: divide them by their maximum.'
    )
