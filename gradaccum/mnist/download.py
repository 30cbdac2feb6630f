"""Fetches IDX files by TFDS's catalogue, checksums and cache.

Preparing a data set, as `tfds.load` does, would need TensorFlow. This does not.
"""

from concurrent import futures
import contextlib
import hashlib
import io
import os
import pathlib
import threading
from typing import Any

import requests
import tensorflow_datasets as tfds

from gradaccum.errors import InputError

ANSWER_SECONDS, STALL_SECONDS = 6.0, 20.0


def fetch(name: str) -> dict[str, pathlib.Path]:
  """Returns the verified local copy of each of a data set's files, by name."""
  root = os.environ.get('TFDS_DATA_DIR') or '~/tensorflow_datasets'
  downloads = pathlib.Path(root).expanduser() / 'downloads'
  manual = downloads / 'manual' / name  # The data sets share file names.
  infos = tfds.builder_cls(name).url_infos
  try:
    # TFDS's names for cached files are its own affair, so go by their sizes.
    cached = {path.stat().st_size for path in downloads.glob(f'{name}/*')}
    cached |= {path.stat().st_size for path in downloads.glob('*.gz')}
    for url, info in infos.items():
      if not (manual / info.filename).exists() and info.size not in cached:
        _download(url, info, manual / info.filename)
    manager = tfds.download.DownloadManager(
        download_dir=downloads, manual_dir=manual, url_infos=infos,
        dataset_name=name, force_checksums_validation=True)
    with contextlib.redirect_stderr(io.StringIO()):  # Its empty progress bars.
      return {
          info.filename: pathlib.Path(manager.download(url))
          for url, info in infos.items()}
  except Exception as error:  # TFDS exports no class for a wrong checksum.
    cause = str(error).partition('\n')[0].rstrip('.:')
    raise InputError(
        f'Cannot get {name}: {cause}.\nPut intact copies of its four .gz files '
        f'in {manual}, or use --config.dataset=sample, which needs no network.'
    ) from error


def _download(url: str, info: Any, path: pathlib.Path) -> None:
  """TFDS's own downloader would wait for ever, in a thread deaf to Ctrl-C."""
  with _answer(url) as reply:
    if not reply.ok:
      raise ConnectionError(f'{url} gave HTTP {reply.status_code}')
    print(f'Downloading {path} ...', flush=True)
    try:
      body = reply.content
    except requests.RequestException as error:
      raise ConnectionError(
          f'{url} broke off, or stalled for {STALL_SECONDS:g} s') from error
  if hashlib.sha256(body).hexdigest() != info.checksum:
    raise ConnectionError(f'{url} gave a file with the wrong checksum')
  path.parent.mkdir(parents=True, exist_ok=True)
  partial = path.with_suffix(f'.{os.getpid()}.partial')
  partial.write_bytes(body)
  partial.replace(path)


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
