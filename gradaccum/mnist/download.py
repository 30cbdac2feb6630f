"""Downloads data sets into the cache of TensorFlow Datasets (TFDS).

TFDS itself is not used: it fails to import on Colab, and its downloader has no
time limit and ignores Ctrl-C. Pooch's has no limit on a name lookup.
"""

from concurrent import futures
import hashlib
import io
import os
import pathlib
import sys
import threading
from typing import NamedTuple

import requests
import tqdm

from gradaccum.errors import InputError

ANSWER_SECONDS, STALL_SECONDS = 6.0, 20.0


class File(NamedTuple):
  url: str
  size: int
  sha256: str


def catalogue(name: str) -> list[File]:
  """Returns the four files of a data set."""
  text = pathlib.Path(__file__).with_name('catalogue.txt').read_text()
  lines = [x.split() for x in text.splitlines() if x.startswith(f'{name} ')]
  return [File(url, int(size), sha256) for _, size, sha256, url in lines]


def cache() -> pathlib.Path:
  root = os.environ.get('TFDS_DATA_DIR') or '~/tensorflow_datasets'
  return pathlib.Path(root).expanduser() / 'downloads'


def fetch(name: str) -> dict[str, pathlib.Path]:
  """Returns a verified local copy of each of a data set's files, by name."""
  manual = cache() / 'manual' / name  # The data sets share file names.
  files = {file.url.rpartition('/')[2]: file for file in catalogue(name)}
  try:
    cached = [*cache().glob(f'{name}/*'), *cache().glob('*.gz')]
    return {
        filename: _local_copy(file, manual / filename, cached)
        for filename, file in files.items()}
  except OSError as error:
    raise InputError(
        f'Cannot get {name}: {error}.\nPut intact copies of its four .gz files '
        f'in {manual}, or use --config.dataset=sample, which needs no network.'
    ) from error


def _local_copy(
    file: File, path: pathlib.Path, cached: list[pathlib.Path]) -> pathlib.Path:
  # TFDS renames what it downloads, so find its copy by size and checksum.
  for copy in path, *cached:
    same_size = copy.is_file() and copy.stat().st_size == file.size
    if same_size and _sha256(copy.read_bytes()) == file.sha256:
      return copy
  if path.exists():  # The user may have put it there, so don't overwrite it.
    raise OSError(f'{path} has the wrong checksum')

  body = _download(file.url, file.size, path)
  if _sha256(body) != file.sha256:
    raise ConnectionError(f'{file.url} gave a file with the wrong checksum')
  path.parent.mkdir(parents=True, exist_ok=True)
  partial = path.with_suffix(f'.{os.getpid()}.partial')
  partial.write_bytes(body)
  return partial.replace(path)


def _download(url: str, size: int, path: pathlib.Path) -> bytes:
  with _answer(url) as reply:
    if not reply.ok:
      raise ConnectionError(f'{url} gave HTTP {reply.status_code}')

    print(f'Downloading {path} ...', flush=True)
    live = sys.stdout.isatty() or 'ipykernel' in sys.modules
    body = io.BytesIO()
    try:
      with tqdm.tqdm.wrapattr(
          body, 'write', size, file=sys.stdout, disable=not live) as counted:
        for chunk in reply.iter_content(2**16):
          counted.write(chunk)
    except requests.RequestException as error:
      raise ConnectionError(
          f'{url} broke off, or stalled for {STALL_SECONDS:g} s') from error
  return body.getvalue()


def _sha256(body: bytes) -> str:
  return hashlib.sha256(body).hexdigest()


def _answer(url: str) -> requests.Response:
  """Sends the request, and waits up to `ANSWER_SECONDS` for its headers."""
  answer: futures.Future = futures.Future()

  def ask() -> None:
    try:
      answer.set_result(requests.get(url, stream=True, timeout=STALL_SECONDS))
    except requests.RequestException as error:
      answer.set_exception(error)

  # In a thread, because no timeout covers a name lookup that hangs.
  threading.Thread(target=ask, daemon=True).start()
  try:
    return answer.result(ANSWER_SECONDS)
  except (TimeoutError, requests.RequestException) as error:
    raise ConnectionError(f'no network: {url} did not answer') from error
