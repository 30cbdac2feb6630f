"""Fetches IDX files by TFDS's catalogue, and shares its cache.

The download is ours because TFDS's sets no time limit and is deaf to Ctrl-C,
and Pooch's waits for as long as a name lookup hangs.
"""

from concurrent import futures
import hashlib
import io
import os
import pathlib
import sys
import threading
from typing import Any

import requests
import tensorflow_datasets as tfds
import tqdm

from gradaccum.errors import InputError

ANSWER_SECONDS, STALL_SECONDS = 6.0, 20.0


def fetch(name: str) -> dict[str, pathlib.Path]:
  """Returns the verified local copy of each of a data set's files, by name."""
  if not hasattr(tfds, 'builder_cls'):  # TFDS only logs a failure to import.
    raise InputError(
        f'Cannot get {name}: TensorFlow Datasets failed to import. If it '
        'blames Protobuf, as on Colab, run pip install '
        '"tensorflow-metadata<1.18" and restart Python. Or use dataset=sample.')

  root = os.environ.get('TFDS_DATA_DIR') or '~/tensorflow_datasets'
  downloads = pathlib.Path(root).expanduser() / 'downloads'
  manual = downloads / 'manual' / name  # The data sets share file names.
  infos = tfds.builder_cls(name).url_infos
  try:
    cached = [*downloads.glob(f'{name}/*'), *downloads.glob('*.gz')]
    return {
        info.filename: _local_copy(url, info, manual / info.filename, cached)
        for url, info in infos.items()}
  except OSError as error:
    raise InputError(
        f'Cannot get {name}: {error}.\nPut intact copies of its four .gz files '
        f'in {manual}, or use --config.dataset=sample, which needs no network.'
    ) from error


def _local_copy(
    url: str, info: Any, path: pathlib.Path, cached: list[pathlib.Path]
) -> pathlib.Path:
  # TFDS's names for cached files are its own affair, so go by their contents.
  for copy in path, *cached:
    same_size = copy.is_file() and copy.stat().st_size == info.size
    if same_size and _is_intact(copy.read_bytes(), info):
      return copy
  if path.exists():  # Someone put it there, so it is not ours to replace.
    raise OSError(f'{path} has the wrong checksum')

  body = _download(url, info.size, path)
  if not _is_intact(body, info):
    raise ConnectionError(f'{url} gave a file with the wrong checksum')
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
          body, 'write', int(size), file=sys.stdout, disable=not live
      ) as counted:
        for chunk in reply.iter_content(2**16):
          counted.write(chunk)
    except requests.RequestException as error:
      raise ConnectionError(
          f'{url} broke off, or stalled for {STALL_SECONDS:g} s') from error
  return body.getvalue()


def _is_intact(body: bytes, info: Any) -> bool:
  return hashlib.sha256(body).hexdigest() == info.checksum


def _answer(url: str) -> requests.Response:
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
