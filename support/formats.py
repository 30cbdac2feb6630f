"""Reads `dataset=PATH`: an `.npz` file, or a folder of four files."""

from collections.abc import Iterator
import contextlib
import gzip
import math
from pathlib import Path
import re
import struct
from typing import NamedTuple
import zipfile
import zlib

import numpy as np

from support import InputError, standardise
from support.types import ImagesAndLabels, NamedArrays

MAX_BYTES = 2**30  # For one array. MNIST's largest has 47 million.
_NPY_HEADER_BYTES = 128
# The words in a name that mean the same as Keras's `x`, `y` and `test`.
_SYNONYMS = {'images': 'x', 'imgs': 'x', 'labels': 'y', 't10k': 'test'}
_IDX_ENDING = r'[-_.]idx\d[-_.]ubyte(?:\.gz)?'
_IDX_TYPES = {8: 'u1', 9: 'i1', 11: '>i2', 12: '>i4', 13: '>f4', 14: '>f8'}
_GZIP_SIGNATURE = b'\x1f\x8b'
_READING_ERRORS = (
  OSError,
  EOFError,
  MemoryError,
  ValueError,
  RuntimeError,
  struct.error,
  zlib.error,
  zipfile.BadZipFile,
)
_WHAT_WE_READ = (
  'A data set is a folder of four IDX files, gzipped or not, or of four .npz '
  'files; or one .npz file with the numeric arrays x_train, y_train, x_test, '
  'y_test. Names like train_images work too. Unpack any other archive and name '
  'its folder. For a table, such as a CSV file, save those four arrays with '
  'numpy.savez.'
)


class Candidate(NamedTuple):
  """A stored array, and what its name says that it is."""

  path: Path
  member: str | None  # Its name within the file, if that has several arrays.
  data_set: str  # `k49`, for `k49-test-imgs`.
  part: str  # `x_test`, for `k49-test-imgs`.

  def label(self) -> str:
    return self.member or str(self.path)


def read(path: Path) -> tuple[ImagesAndLabels, ImagesAndLabels]:
  """Returns the training and the test set."""
  candidates = _find_in_folder(path) if path.is_dir() else _find_in_npz(path)
  return standardise.standardise(_read_parts(path, candidates), str(path))


def _find_in_npz(path: Path) -> list[Candidate]:
  with _reading(path), _open_npz(path) as archive:
    members = archive.namelist()
    # If all four have Keras's exact names, ignore the file's other arrays.
    keras_members = [f'{part}.npy' for part in standardise.PARTS]
    if set(keras_members) <= set(members):
      members = keras_members

    candidates = [
      _candidate(member.removesuffix('.npy'), path, member)
      for member in members
    ]
    missing = _missing_parts(candidates)
    if missing:
      raise ValueError(
        f'it holds {", ".join(members[:8])}, and no {missing[0]}'
      )
  return candidates


def _find_in_folder(folder: Path) -> list[Candidate]:
  """Finds four IDX files at any depth, or else `.npz` files of one array."""
  candidates = _files_ending_in(_IDX_ENDING, folder)
  if _missing_parts(candidates):
    candidates += _files_ending_in(r'\.npz', folder)

  missing = _missing_parts(candidates)
  if missing:
    idx_name = standardise.PARTS[missing[0]]
    raise InputError(
      f'{folder} has no file like {idx_name}-idx?-ubyte[.gz] or '
      f'{missing[0]}.npz. {_WHAT_WE_READ}'
    )
  return candidates


def _files_ending_in(ending: str, folder: Path) -> list[Candidate]:
  candidates = []
  for path in sorted(folder.rglob('[!.]*')):  # Hidden files are left out.
    match = re.fullmatch(f'(.*){ending}', path.name.lower())
    if match and path.is_file():
      candidates.append(_candidate(match[1], path, member=None))
  return candidates


def _candidate(stem: str, path: Path, member: str | None) -> Candidate:
  """A name ends in a kind (x or y) and a split, in either order."""
  words = re.split('[-_]', stem.lower())
  words = [_SYNONYMS.get(word, word) for word in words]
  last_two = words[-2:]
  if last_two[-1] in ('x', 'y'):
    last_two.reverse()
  return Candidate(
    path, member, data_set='_'.join(words[:-2]), part='_'.join(last_two)
  )


def _missing_parts(candidates: list[Candidate]) -> list[str]:
  found = {candidate.part for candidate in candidates}
  return [part for part in standardise.PARTS if part not in found]


def _read_parts(source: Path, candidates: list[Candidate]) -> NamedArrays:
  """Reads each part. All must be of one data set, and copies must be equal."""

  def ambiguous(one: Candidate, other: Candidate) -> InputError:
    return InputError(
      f'{one.label()} and {other.label()} belong to different data sets, so '
      f'{source} is ambiguous. Give each a folder or a file of its own, and '
      'name that.'
    )

  arrays = {}
  chosen = []
  for part in standardise.PARTS:
    first, *copies = [
      candidate for candidate in candidates if candidate.part == part
    ]
    arrays[part] = _read_array(first)
    for copy in copies:
      if copy.data_set != first.data_set:
        raise ambiguous(first, copy)
      if not np.array_equal(arrays[part], _read_array(copy)):
        raise ambiguous(first, copy)

    chosen.append(first)
    if first.data_set != chosen[0].data_set:
      raise ambiguous(chosen[0], first)
  return arrays


def _read_array(candidate: Candidate) -> np.ndarray:
  with _reading(candidate.path):
    if candidate.member or candidate.path.suffix.lower() == '.npz':
      return _read_npz(candidate.path, candidate.member)
    return read_idx(candidate.path)


def _read_npz(path: Path, member: str | None) -> np.ndarray:
  """Reads one array of an `.npz` file: by default, the only one."""
  with _open_npz(path) as archive:
    if member is None:
      members = archive.namelist()
      if len(members) != 1:
        raise ValueError(f'it holds {len(members)} arrays, and should hold one')
      member = members[0]

    if archive.getinfo(member).file_size > MAX_BYTES + _NPY_HEADER_BYTES:
      raise ValueError(f'{member} is too large: the limit is 1 GiB')
    with archive.open(member) as file:
      return np.lib.format.read_array(file, allow_pickle=False)


def _open_npz(path: Path) -> zipfile.ZipFile:
  try:
    return zipfile.ZipFile(path)
  except zipfile.BadZipFile as error:
    raise ValueError('it is not an .npz file, or only a part of one') from error


def read_idx(path: Path) -> np.ndarray:
  """Reads MNIST's format, gzipped or not, whatever the file's name says."""
  with path.open('rb') as raw_file:
    is_gzipped = raw_file.peek(2).startswith(_GZIP_SIGNATURE)
    file = gzip.GzipFile(fileobj=raw_file) if is_gzipped else raw_file

    zero, type_code, rank = struct.unpack('>HBB', file.read(4))
    if zero != 0 or type_code not in _IDX_TYPES:
      raise ValueError('it has no IDX header')
    dtype = np.dtype(_IDX_TYPES[type_code])
    shape = struct.unpack(f'>{rank}I', file.read(4 * rank))
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES:
      raise ValueError(f'its shape is {shape}, and the limit is 1 GiB')

    body = file.read(size + 1)  # One more byte shows if the file is too long.
  if len(body) != size:
    fault = 'truncated' if len(body) < size else 'too long'
    raise ValueError(f'it is {fault} for its shape, {shape}')
  return np.frombuffer(body, dtype).reshape(shape)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
  """Names the file in any error of the block."""
  try:
    yield
  except _READING_ERRORS as error:
    raise InputError(f'Cannot read {path}: {error}. {_WHAT_WE_READ}') from error
