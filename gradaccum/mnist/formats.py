"""Reads images and labels from an `.npz` file or a folder of IDX files."""

import gzip
import math
import pathlib
import re
import struct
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
_MOST_CLASSES = 100_000
_WHAT_WE_READ = (
    'A data set is a folder of four IDX files, gzipped or not, or an .npz file '
    f'with the numeric arrays {", ".join(NAMES)}. Unpack any other archive and '
    'name its folder. To convert a table, see "Data" in docs/reference.md.')
Arrays = dict[str, np.ndarray]


def read_npz(path: pathlib.Path) -> Arrays:
  """Returns the four arrays of `NAMES`, as they are stored."""
  if not zipfile.is_zipfile(path):
    raise InputError(f'{path} is not a whole .npz file. {_WHAT_WE_READ}')
  try:
    with np.load(path, allow_pickle=False) as archive:
      if not set(NAMES) <= set(archive):
        raise ValueError(f'it holds {", ".join(archive.zip.namelist()[:8])}')
      if max(file.file_size for file in archive.zip.filelist
             if file.filename.removesuffix('.npy') in NAMES) > MAX_BYTES + 128:
        raise MemoryError
      return {name: archive[name] for name in NAMES}
  except MemoryError as error:
    raise InputError(
        f'{path} has too large an array: the limit is 1 GiB.') from error
  except _UNREADABLE as error:
    raise InputError(f'Cannot read {path}: {error}. {_WHAT_WE_READ}') from error


def read_idx_folder(folder: pathlib.Path) -> Arrays:
  """Finds the four IDX files at any depth. Copies of one must be equal."""
  paths = sorted(path for path in folder.rglob('[!.]*') if path.is_file())
  arrays: Arrays = {}
  data_sets: dict[str | None, pathlib.Path] = {}  # A file for each prefix.
  for name, stem in NAMES.items():
    # EMNIST puts its own name first, and writes "test" for "t10k".
    kind = stem.replace('t10k', '(?:t10k|test)').replace('-', '[-_]')
    pattern = rf'(?:(.*)[-_])?{kind}[-_.]idx\d[-_.]ubyte(?:\.gz)?'
    found = []
    for path in paths:
      if match := re.fullmatch(pattern, path.name.lower()):
        found.append(path)
        data_sets.setdefault(match[1], path)
    if not found:
      raise InputError(
          f'{folder} has no file like {stem}-idx?-ubyte[.gz]. {_WHAT_WE_READ}')
    arrays[name] = read_idx(found[0])
    rivals = list(data_sets.values())[1:] or [
        p for p in found[1:] if not np.array_equal(arrays[name], read_idx(p))]
    if rivals:
      first = next(iter(data_sets.values())) if len(data_sets) > 1 else found[0]
      raise InputError(
          f'{first} and {rivals[0]} belong to different data sets, so {folder} '
          'is ambiguous. Give each a folder of its own, and name that.')
  return arrays


def read_idx(path: pathlib.Path) -> np.ndarray:
  """Reads one IDX file, gzipped or not, whatever its name says."""
  try:
    with path.open('rb') as raw:
      zipped = raw.peek(2)[:2] == b'\x1f\x8b'
      file = gzip.GzipFile(fileobj=raw) if zipped else raw
      zero, kind, rank = struct.unpack('>HBB', file.read(4))
      if zero or kind not in _IDX_TYPES:
        raise ValueError('it has no IDX header')
      shape = struct.unpack(f'>{rank}I', file.read(4 * rank))
      dtype = np.dtype(_IDX_TYPES[kind])
      size = math.prod(shape) * dtype.itemsize
      if size > MAX_BYTES:
        raise ValueError(f'its shape is {shape}, and the limit is 1 GiB')
      body = file.read(size + 1)
      if len(body) != size:
        fault = 'truncated' if len(body) < size else 'too long'
        raise ValueError(f'it is {fault} for its shape, {shape}')
      return np.frombuffer(body, dtype).reshape(shape)
  except _UNREADABLE as error:
    raise InputError(
        f'{path}: cannot read it: {error}. Replace it with a whole IDX file.'
    ) from error


def standardise(arrays: Arrays, source: str) -> Arrays:
  """Returns uint8 `[n, height, width, channels]` images and int32 labels."""
  names = {name: f'{source}: {name} ({stem})' for name, stem in NAMES.items()}
  for name in NAMES:
    if (dtype := arrays[name].dtype).kind not in 'buif':
      raise InputError(f'{names[name]} holds {dtype} values, not numbers.')
  clean, scales = {}, set()
  for x, y in ('x_train', 'y_train'), ('x_test', 'y_test'):
    clean[x], scale = _pixels(_shaped(arrays[x], names[x]), names[x])
    clean[y] = _labels(arrays[y], names[y])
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
  train, test = clean['x_train'].shape[1:], clean['x_test'].shape[1:]
  if train != test:
    raise InputError(
        f'{source}: the images of x_train are {train}, but those of x_test are '
        f'{test}. Resize them alike.')
  return clean


def _shaped(x: np.ndarray, name: str) -> np.ndarray:
  shape = [n for n in x.shape[1:] if n != 1]
  if len(shape) == 1 and math.isqrt(shape[0])**2 == shape[0]:
    shape = [math.isqrt(shape[0])] * 2  # Flat and square.
  if len(shape) not in (2, 3) or not x.size:
    raise InputError(
        f'{name} has shape {x.shape}. It needs one or more images, as '
        '[n, height, width] or [n, height, width, channels].')
  x = x.reshape(len(x), *shape, *[1] * (3 - len(shape)))
  channels_first = x.shape[1] <= 4 < x.shape[3]  # As PyTorch has them.
  return np.moveaxis(x, 1, 3) if channels_first else x


def _pixels(x: np.ndarray, name: str) -> tuple[np.ndarray, int]:
  """Returns bytes, and the factor that made them."""
  if not np.isfinite(x).all():
    raise InputError(f'{name} has NaN or infinite pixels. Drop those images.')
  low, high = float(x.min()), float(x.max())
  # A range is judged as it will be rounded, so 1.0000001 counts as 1.
  scale = 255 if high * 255 < 255.5 else 1
  # Fractions that peak a little above 1 are neither range: 0..255 would be
  # read as all but black.
  if low * scale <= -0.5 or high >= 255.5 or (
      scale == 1 and high < 16 and (x % 1).any()):
    raise InputError(
        f'{name} has pixels from {low:g} to {high:g}. Scale them to 0..1 or '
        '0..255.')
  if 0 < high * scale < 1.5:
    raise InputError(
        f'{name} has no pixel above {high:.2g}, so its images would be black. '
        'Were they divided by 255 twice? Scale them to 0..1 or 0..255.')
  if x.dtype != np.uint8 or scale != 1:
    x = np.rint(x.astype(np.float32) * scale).astype(np.uint8)
  return x, scale


def _labels(y: np.ndarray, name: str) -> np.ndarray:
  wide = y.ndim == 2 and y.shape[1] > 1
  if wide and np.isin(y, (0, 1)).all() and all(y.sum(1) == 1):
    y = y.argmax(1)
  if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
    raise InputError(
        f'{name} has shape {y.shape}. Labels must be a list, a column, or '
        'one-hot rows with a single 1 each.')
  wrong = y[~np.isin(y, range(_MOST_CLASSES))]
  if wrong.size:
    raise InputError(
        f'{name} has the label {wrong[0]}, out of range. Labels must be whole '
        f'numbers from 0 to {_MOST_CLASSES - 1:,}.')
  return y.reshape(-1).astype(np.int32)
