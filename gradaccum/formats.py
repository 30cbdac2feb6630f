"""Reads images and labels from an `.npz` file or a folder of IDX files."""

import gzip
import math
import pathlib
import re
import struct
from typing import IO
import zipfile
import zlib

import numpy as np

from gradaccum.errors import InputError

MAX_BYTES = 2**30  # For one array. MNIST's largest has 47 million.
# Keras's name for each array, and how its IDX file's name starts.
NAMES = {
    'x_train': 'train-images', 'y_train': 'train-labels',
    'x_test': 't10k-images', 'y_test': 't10k-labels',
}
_IDX_TYPES = {8: 'u1', 9: 'i1', 11: '>i2', 12: '>i4', 13: '>f4', 14: '>f8'}
_UNREADABLE = (
    OSError, EOFError, ValueError, RuntimeError, struct.error, zlib.error,
    zipfile.BadZipFile,
)
Arrays = dict[str, np.ndarray]


def read_npz(path: pathlib.Path) -> Arrays:
  """Returns the four arrays of `NAMES`, as they are stored."""
  arrays = {}
  name = 'it'
  try:
    with zipfile.ZipFile(path) as archive:
      for name in NAMES:
        if f'{name}.npy' not in archive.namelist():
          raise ValueError(f'it is not among {archive.namelist()}')
        with archive.open(f'{name}.npy') as file:
          arrays[name] = _read_npy(file)
  except _UNREADABLE as error:
    raise InputError(
        f'{path}: cannot read {name}: {error}. Expected a whole .npz file with '
        f'the numeric arrays {", ".join(NAMES)}.') from error
  return arrays


def read_idx_folder(folder: pathlib.Path) -> Arrays:
  """Finds the four IDX files at any depth. Copies of one must be equal."""
  paths = sorted(path for path in folder.rglob('*') if path.is_file())
  arrays = {}
  for name, stem in NAMES.items():
    pattern = stem.replace('-', '[-_]') + r'[-_.]idx\d[-_.]ubyte(\.gz)?'
    found = [p for p in paths if re.fullmatch(pattern, p.name, re.IGNORECASE)]
    if not found:
      raise InputError(
          f'{folder} has no file like {stem}-idx?-ubyte[.gz]. Name a folder '
          'that holds all four IDX files.')
    arrays[name] = read_idx(found[0])
    for other in found[1:]:
      if not np.array_equal(arrays[name], read_idx(other)):
        raise InputError(
            f'{found[0]} and {other} differ, so the data set is ambiguous. '
            'Name the subfolder that you mean.')
  return arrays


def read_idx(path: pathlib.Path) -> np.ndarray:
  """Reads one IDX file, zipped or not, whatever its name says."""
  try:
    with path.open('rb') as raw:
      zipped = raw.peek(2)[:2] == b'\x1f\x8b'
      file = gzip.GzipFile(fileobj=raw) if zipped else raw
      zero, kind, rank = struct.unpack('>HBB', file.read(4))
      if zero or kind not in _IDX_TYPES:
        raise ValueError('it has no IDX header')
      shape = struct.unpack(f'>{rank}I', file.read(4 * rank))
      return _read_body(file, shape, np.dtype(_IDX_TYPES[kind]))
  except _UNREADABLE as error:
    raise InputError(
        f'{path}: cannot read it: {error}. Replace it with a whole IDX file.'
    ) from error


def _read_npy(file: IO[bytes]) -> np.ndarray:
  npy = np.lib.format
  old = npy.read_magic(file) == (1, 0)
  read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
  shape, fortran_order, dtype = read_header(file)
  if dtype.kind not in 'buif':
    what = 'pickled objects' if dtype.hasobject else f'{dtype} values'
    raise ValueError(f'it holds {what}, not numbers')
  if fortran_order:
    return _read_body(file, shape[::-1], dtype).T
  return _read_body(file, shape, dtype)


def _read_body(
    file: IO[bytes] | gzip.GzipFile, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
  size = math.prod(shape) * dtype.itemsize
  if not 0 <= size <= MAX_BYTES:
    raise ValueError(
        f'its header claims shape {shape}, {size:,} bytes; the limit is 1 GiB')
  body = file.read(size + 1)
  if len(body) != size:
    fault = 'truncated' if len(body) < size else 'too long'
    raise ValueError(f'it is {fault} for its shape, {shape}')
  return np.frombuffer(body, dtype).reshape(shape)


def standardise(arrays: Arrays, source: str) -> Arrays:
  """Returns uint8 `[n, 28, 28, 1]` images and int32 `[n]` labels, or raises."""
  clean, scales = {}, set()
  for x, y in ('x_train', 'y_train'), ('x_test', 'y_test'):
    clean[x], scale = _images(arrays[x], f'{source}: {x} ({NAMES[x]})')
    clean[y] = _labels(arrays[y], f'{source}: {y} ({NAMES[y]})')
    if len(clean[x]) != len(clean[y]):
      raise InputError(
          f'{source}: {x} has {len(clean[x])} images but {y} has '
          f'{len(clean[y])} labels. Give each image one label.')
    if clean[x].any():
      scales.add(scale)
  if len(scales) > 1:
    raise InputError(
        f'{source}: one of x_train and x_test has pixels in 0..1, the other in '
        '0..255. Scale them alike.')
  return clean


def _images(x: np.ndarray, name: str) -> tuple[np.ndarray, int]:
  if [n for n in x.shape[1:] if n != 1] not in ([28, 28], [784]) or not len(x):
    raise InputError(
        f'{name} has shape {x.shape}. It needs one or more 28x28 grey images.')
  if not np.isfinite(x).all():
    raise InputError(f'{name} has NaN or infinite pixels. Drop those images.')
  low, high = float(x.min()), float(x.max())
  # Fractions that peak a little above 1 are neither range: 0..255 would be
  # read as all but black.
  if low < 0 or high > 255 or (1 < high < 16 and (x % 1).any()):
    raise InputError(
        f'{name} has pixels from {low:g} to {high:g}. Scale them to 0..1 or '
        '0..255.')
  scale = 255 if high <= 1 else 1
  if x.dtype != np.uint8 or scale != 1:
    x = np.rint(x.astype(np.float32) * scale).astype(np.uint8)
  return x.reshape(-1, 28, 28, 1), scale


def _labels(y: np.ndarray, name: str) -> np.ndarray:
  if y.shape[1:] == (10,) and np.isin(y, (0, 1)).all() and all(y.sum(1) == 1):
    y = y.argmax(1)
  if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
    raise InputError(
        f'{name} has shape {y.shape}. Labels must be a list, a column, or '
        'one-hot rows of 10 with a single 1 each.')
  wrong = y[~np.isin(y, range(10))]
  if wrong.size:
    raise InputError(
        f'{name} has the label {wrong[0]}, out of range. Labels must be whole '
        'numbers from 0 to 9.')
  return y.reshape(-1).astype(np.int32)
