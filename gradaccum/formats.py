"""Reads images and labels from an `.npz` file, or a folder of four files."""

from collections.abc import Callable, Iterable, Iterator
import contextlib
import functools
import gzip
import math
import pathlib
import re
import struct
import zipfile
import zlib

import numpy as np

MAX_BYTES = 2**30  # For one array. MNIST's largest has 47 million.
# Keras's name for each array, and how its IDX file's name starts.
NAMES = {
  'x_train': 'train-images',
  'y_train': 'train-labels',
  'x_test': 't10k-images',
  'y_test': 't10k-labels',
}
# A name ends in a kind (x or y) and a split, in either order. Their synonyms:
_WORDS = {'images': 'x', 'imgs': 'x', 'labels': 'y', 't10k': 'test'}
_IDX_ENDING = r'[-_.]idx\d[-_.]ubyte(?:\.gz)?'
_IDX_TYPES = {8: 'u1', 9: 'i1', 11: '>i2', 12: '>i4', 13: '>f4', 14: '>f8'}
_UNREADABLE = (
  OSError,
  EOFError,
  MemoryError,
  ValueError,
  RuntimeError,
  struct.error,
  zlib.error,
  zipfile.BadZipFile,
)
_MOST_CLASSES = 100_000
_DIM = 64  # A quarter of white. scikit-learn's digits reach 16.
_WHAT_WE_READ = (
  'A data set is a folder of four IDX files, gzipped or not, or of four .npz '
  f'files; or one .npz file with the numeric arrays {", ".join(NAMES)}. '
  'Names like train_images work too. Unpack any other archive and name its '
  'folder. To convert a table, see "Data" in docs/reference.md.'
)
Arrays = dict[str, np.ndarray]


def read(source: str, refusal: type[Exception] = ValueError) -> list[tuple]:
  """Returns (images, labels) for training and testing, or raises `refusal`."""
  path = pathlib.Path(source).expanduser()
  try:
    stored = read_folder(path) if path.is_dir() else read_npz(path)
    arrays = standardise(stored, source)
  except ValueError as error:
    raise refusal(error) from error
  if (brightest := arrays['x_train'].max()) < _DIM:
    print(
      f'The pixels of {source} go from {stored["x_train"].min():g} to only '
      f'{stored["x_train"].max():g}, which is {brightest / 255:.0%} of '
      'white. Images so dim train badly: divide them by their maximum.'
    )
  return [(arrays[f'x_{x}'], arrays[f'y_{x}']) for x in ('train', 'test')]


def read_npz(path: pathlib.Path) -> Arrays:
  """Returns the four arrays of `NAMES`, as they are stored."""
  with _reading(path), zipfile.ZipFile(path) as archive:
    files = archive.namelist()
    stems = {file: file.removesuffix('.npy') for file in files}
    if missing := _missing(stems.values()):
      raise ValueError(f'it holds {", ".join(files[:8])}, and no {missing[0]}')

  # If all four have Keras's exact names, ignore the file's other arrays.
  if set(NAMES) <= set(stems.values()):
    stems = {file: stem for file, stem in stems.items() if stem in NAMES}
  return _gather(path, stems, functools.partial(_read_array, path))


def read_folder(folder: pathlib.Path) -> Arrays:
  """Finds four IDX files at any depth, or else `.npz` files of one array."""
  paths = sorted(path for path in folder.rglob('[!.]*') if path.is_file())
  for ending in _IDX_ENDING, rf'{_IDX_ENDING}|\.npz':
    stems = {
      str(path): match[1]
      for path in paths
      if (match := re.fullmatch(f'(.*)(?:{ending})', path.name.lower()))
    }
    if not (missing := _missing(stems.values())):
      return _gather(folder, stems, _read_file)
  raise ValueError(
    f'{folder} has no file like {NAMES[missing[0]]}-idx?-ubyte[.gz] or '
    f'{missing[0]}.npz. {_WHAT_WE_READ}'
  )


def _parse(stem: str) -> tuple[str, str]:
  """Returns the data set and the part: `k49-test-imgs` is k49's `x_test`."""
  words = [_WORDS.get(word, word) for word in re.split('[-_]', stem.lower())]
  kind_first = sorted(words[-2:], key=len)  # `x` and `y` are the shortest.
  return '_'.join(words[:-2]), '_'.join(kind_first)


def _missing(stems: Iterable[str]) -> list[str]:
  parts = {part for _, part in map(_parse, stems)}
  return [name for name in NAMES if name not in parts]


def _gather(source: object, stems: dict[str, str], read: Callable) -> Arrays:
  """Reads each part. All must be of one data set, and copies must be equal."""

  def ambiguous(one: str, other: str) -> ValueError:
    return ValueError(
      f'{one} and {other} belong to different data sets, so {source} is '
      'ambiguous. Give each a folder or a file of its own, and name that.'
    )

  data_set = {file: _parse(stem)[0] for file, stem in stems.items()}
  arrays, chosen = {}, []
  for name in NAMES:
    first, *copies = (file for file in stems if _parse(stems[file])[1] == name)
    arrays[name] = read(first)
    for copy in copies:
      same_set = data_set[copy] == data_set[first]
      if not (same_set and np.array_equal(arrays[name], read(copy))):
        raise ambiguous(first, copy)

    chosen.append(first)
    if data_set[first] != data_set[chosen[0]]:
      raise ambiguous(chosen[0], first)
  return arrays


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
  try:
    yield
  except _UNREADABLE as error:
    raise ValueError(f'Cannot read {path}: {error}. {_WHAT_WE_READ}') from error


def _read_array(path: pathlib.Path, member: str | None = None) -> np.ndarray:
  """Reads one array of an `.npz` file: by default, the only one."""
  with _reading(path), zipfile.ZipFile(path) as archive:
    members = [member] if member else archive.namelist()
    if len(members) != 1:
      raise ValueError(f'it holds {len(members)} arrays, and should hold one')
    if archive.getinfo(members[0]).file_size > MAX_BYTES + 128:  # The header.
      raise ValueError(f'{members[0]} is too large: the limit is 1 GiB')
    with archive.open(members[0]) as file:
      return np.lib.format.read_array(file, allow_pickle=False)


def _read_file(name: str) -> np.ndarray:
  """Reads an `.npz` file of one array, or an IDX file, gzipped or not."""
  if (path := pathlib.Path(name)).suffix.lower() == '.npz':
    return _read_array(path)
  with _reading(path), path.open('rb') as raw:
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


def standardise(arrays: Arrays, source: str) -> Arrays:
  """Returns uint8 `[n, height, width, channels]` images and int32 labels."""
  names = {name: f'{source}: {name} ({stem})' for name, stem in NAMES.items()}
  for name in NAMES:
    if (dtype := arrays[name].dtype).kind not in 'buif':
      raise ValueError(f'{names[name]} holds {dtype} values, not numbers.')

  clean, scales = {}, set()
  for x, y in ('x_train', 'y_train'), ('x_test', 'y_test'):
    clean[x], scale = _pixels(_shaped(arrays[x], names[x]), names[x])
    clean[y] = _labels(arrays[y], names[y])
    if len(clean[x]) != len(clean[y]):
      raise ValueError(
        f'{source}: {x} has {len(clean[x])} images but {y} has '
        f'{len(clean[y])} labels. Give each image one label.'
      )
    if clean[x].any():  # Black images fit either range.
      scales.add(scale)

  if len(scales) > 1:
    raise ValueError(
      f'{source}: one of x_train and x_test has pixels in 0..1, '
      'the other in 0..255. Scale them alike.'
    )
  train, test = clean['x_train'].shape[1:], clean['x_test'].shape[1:]
  if train != test:
    raise ValueError(
      f'{source}: the images of x_train are {train}, but those '
      f'of x_test are {test}. Resize them alike.'
    )
  if len(classes := np.unique(clean['y_train'])) == 1:
    raise ValueError(
      f'{source}: every training label is {classes[0]}, so there is nothing '
      'to learn. If the data came from a table, the labels were probably '
      'taken from the wrong column: some tables have them last. If it is '
      'sorted by label, shuffle it before you split it.'
    )
  return clean


def _shaped(x: np.ndarray, name: str) -> np.ndarray:
  """Returns the images as `[n, height, width, channels]`."""
  shape = [n for n in x.shape[1:] if n != 1]
  if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
    shape = [math.isqrt(shape[0])] * 2  # Flat and square.
  if len(shape) not in (2, 3) or not x.size:
    raise ValueError(
      f'{name} has shape {x.shape}. It needs one or more images, as '
      '[n, height, width] or [n, height, width, channels].'
    )
  x = x.reshape(len(x), *shape, *[1] * (3 - len(shape)))
  channels_first = x.shape[1] <= 4 < x.shape[3]  # As PyTorch has them.
  return np.moveaxis(x, 1, 3) if channels_first else x


def _pixels(x: np.ndarray, name: str) -> tuple[np.ndarray, int]:
  """Returns uint8 pixels, and what they were multiplied by: 1 or 255."""
  if not np.isfinite(x).all():
    raise ValueError(f'{name} has NaN or infinite pixels. Drop those images.')
  low, high = float(x.min()), float(x.max())
  # Allow for rounding errors: a maximum of 1.0000001 still means 0..1.
  scale = 255 if high * 255 < 255.5 else 1
  # Fractions up to 1.3, say, would be almost black if taken for 0..255.
  just_above_1 = scale == 1 and high < 16 and (x % 1).any()
  if low * scale <= -0.5 or high >= 255.5 or just_above_1:
    raise ValueError(
      f'{name} has pixels from {low:g} to {high:g}. Scale them '
      'to 0..1 or 0..255.'
    )
  if 0 < high * scale < 1.5:
    raise ValueError(
      f'{name} has no pixel above {high:.2g}, so its images would be black. '
      'Were they divided by 255 twice? Scale them to 0..1 or 0..255.'
    )
  if x.dtype != np.uint8 or scale != 1:
    x = np.rint(x.astype(np.float32) * scale).astype(np.uint8)
  return x, scale


def _labels(y: np.ndarray, name: str) -> np.ndarray:
  wide = y.ndim == 2 and y.shape[1] > 1
  if wide and np.isin(y, (0, 1)).all() and all(y.sum(1) == 1):
    y = y.argmax(1)
  if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
    raise ValueError(
      f'{name} has shape {y.shape}. Labels must be a list, a '
      'column, or one-hot rows with a single 1 each.'
    )
  wrong = y[~np.isin(y, range(_MOST_CLASSES))]
  if wrong.size:
    raise ValueError(
      f'{name} has the label {wrong[0]}, out of range. Labels '
      f'must be whole numbers from 0 to {_MOST_CLASSES - 1:,}.'
    )
  return y.reshape(-1).astype(np.int32)
