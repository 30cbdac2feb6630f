"""Fetches IDX files through TFDS's catalogue, downloader, checksums and cache.

Preparing a data set, as `tfds.load` does, would need TensorFlow. This does not.
"""

import contextlib
import io
import os
import pathlib
import sys
import threading

import requests
import tensorflow_datasets as tfds

from gradaccum.errors import InputError

_PATIENCE_SECONDS = 6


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
    missing = [
        url for url, info in infos.items()
        if not (manual / info.filename).exists() and info.size not in cached]
    if missing:
      _check_reachable(missing[0])
      print(f'Downloading {name} to {downloads} ...', flush=True)
    manager = tfds.download.DownloadManager(
        download_dir=downloads, manual_dir=manual, url_infos=infos,
        dataset_name=name, force_checksums_validation=True)
    show_bars = missing and sys.stderr.isatty()
    with contextlib.redirect_stderr(sys.stderr if show_bars else io.StringIO()):
      # One by one, so that a failure leaves no download running.
      return {
          info.filename: pathlib.Path(manager.download(url))
          for url, info in infos.items()}
  except Exception as error:  # TFDS exports no class for a wrong checksum.
    cause = str(error).partition('\n')[0].rstrip('.:')
    raise InputError(
        f'Cannot get {name}: {cause}.\nPut intact copies of its four .gz files '
        f'in {manual}, or use --config.dataset=sample, which needs no network.'
    ) from error


def _check_reachable(url: str) -> None:
  """Fails in seconds, where TFDS would retry for minutes."""
  problem = [f'no network: {url} did not answer']

  def ask() -> None:
    with (
        contextlib.suppress(requests.RequestException),
        requests.get(url, stream=True, timeout=_PATIENCE_SECONDS) as reply,
    ):
      problem[0] = '' if reply.ok else f'{url} gave HTTP {reply.status_code}'

  # In a thread, because no timeout covers a name lookup that hangs.
  thread = threading.Thread(target=ask, daemon=True)
  thread.start()
  thread.join(_PATIENCE_SECONDS)
  if problem[0]:
    raise ConnectionError(problem[0])
