"""Batches, and downloads from a server on loopback."""

import gzip
import hashlib
import http.server
import importlib.util
import os
import pathlib
import shutil
import sys
import threading
import tracemalloc
import types
import zlib

import numpy as np
import pytest

import helpers
import input_pipeline
from input_pipeline import load
from support import downloads, InputError, trees

STEMS = {
  'x_train': 'train-images',
  'y_train': 'train-labels',
  'x_test': 't10k-images',
  'y_test': 't10k-labels',
}


@pytest.mark.parametrize(
  'size, rows, updates, last',
  [(60_000, 128, 469, 96), (64, 16, 4, 16), (5, 16, 1, 5)],
)
def test_each_example_once_an_epoch_in_a_fresh_order(size, rows, updates, last):
  split = input_pipeline.Split(np.arange(size), np.arange(size))

  def order(epoch, start=0):
    batches = list(input_pipeline.batches(split, rows, (0, epoch), start))
    assert len(batches) == updates - start
    assert {len(batch['image']) for batch in batches} == {rows}
    assert batches[-1]['mask'].sum() == last
    return [int(x) for b in batches for x in b['label'][b['mask']]]

  assert sorted(order(0)) == sorted(order(1)) == list(range(size))
  assert order(0) != order(1)
  assert order(0, updates - 1) == order(0)[-last:]


def test_padding_is_copies_of_a_real_example():
  split = input_pipeline.Split(np.arange(1, 6), np.arange(11, 16))
  [batch] = input_pipeline.batches(split, 8)
  assert batch['image'].tolist() == [1, 2, 3, 4, 5, 5, 5, 5]
  assert batch['label'].tolist() == [11, 12, 13, 14, 15, 15, 15, 15]
  assert batch['mask'].tolist() == [True] * 5 + [False] * 3


def test_the_checksum_is_of_the_bytes_and_copies_none():
  images = np.random.default_rng(0).integers(
    256, size=(4096, 1024), dtype=np.uint8
  )
  labels = np.arange(6, dtype=np.int32).reshape(2, 3).T  # Not contiguous.
  tracemalloc.start()
  checksum = trees.checksum([images, labels])
  _, peak = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  assert checksum == zlib.crc32(images.tobytes() + labels.tobytes())
  assert peak < images.nbytes / 10


@pytest.fixture
def mirror(tiny, tmp_path, monkeypatch):
  """Serves the tiny data set, and lists it in the catalogue as MNIST."""
  with np.load(tiny) as arrays:
    files = {
      f'{stem}.gz': gzip.compress(helpers.idx(arrays[name]))
      for name, stem in STEMS.items()
    }
  site = types.SimpleNamespace(files=files, fault=None, requests=0)

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
      site.requests += 1
      body = b'<html>' if site.fault == 'page' else files[self.path[1:]]
      is_busy = site.fault == 'busy' or (
        site.fault == 'once' and site.requests == 1
      )
      self.send_response(503 if is_busy else 200)
      self.send_header('Content-Length', str(len(body)))
      self.end_headers()
      self.wfile.write(body[:-9] if site.fault == 'cut' else body)

    def log_message(self, *_):
      pass

  monkeypatch.setenv('TFDS_DATA_DIR', str(tmp_path))
  monkeypatch.setattr('time.sleep', lambda _: None)  # Between retries.
  monkeypatch.setenv('no_proxy', '127.0.0.1')
  monkeypatch.setattr(input_pipeline, 'SAMPLE', tmp_path / 'sample.npz')
  shutil.copy(tiny, tmp_path / 'sample.npz')
  with http.server.HTTPServer(('127.0.0.1', 0), Handler) as server:
    listed = [
      downloads.File(name, len(body), hashlib.sha256(body).hexdigest())
      for name, body in files.items()
    ]
    url = f'http://127.0.0.1:{server.server_port}/'
    monkeypatch.setitem(
      downloads.CATALOGUE, 'mnist', downloads.Source(url, *listed)
    )
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield site
    server.shutdown()


def test_downloads_once_then_uses_the_cache(mirror):
  for _ in range(2):
    ours, sample = ([*map(vars, load(name))] for name in ('mnist', 'sample'))
    assert helpers.gap(ours, sample) == 0
    assert mirror.requests == 4


@pytest.mark.parametrize('place', ['manual/mnist', 'mnist', '.'])
def test_files_put_by_hand_or_by_tfds_are_verified(mirror, tmp_path, place):
  (folder := tmp_path / 'downloads' / place).mkdir(parents=True)
  for name, body in mirror.files.items():
    (folder / name).write_bytes(body)
  assert len(load('mnist')[0]) == 40
  assert mirror.requests == 0

  (folder / name).write_bytes(body[:-1])
  assert len(load('mnist')[0]) == 40
  assert mirror.requests == 1
  assert (folder / name).read_bytes() == body[:-1]


def test_a_download_is_retried_and_shows_its_progress(mirror, capsys):
  mirror.fault = 'once'
  assert len(load('mnist')[0]) == 40
  assert '100%' in capsys.readouterr().err


def test_other_downloads_in_the_cache_are_not_read(
  mirror, tmp_path, monkeypatch
):
  (tmp_path / 'downloads').mkdir()
  (tmp_path / 'downloads' / 'neighbour.gz').write_bytes(b'another data set')
  (tmp_path / 'downloads' / 'dangling.gz').symlink_to('nowhere')
  read = []

  def spy(path, *args, original=pathlib.Path.open, **kwargs):
    read.append(path.name)
    return original(path, *args, **kwargs)

  monkeypatch.setattr(pathlib.Path, 'open', spy)  # `read_bytes` calls it too.
  assert len(load('mnist')[0]) == 40
  assert len(read) == 4
  assert 'neighbour.gz' not in read


@pytest.mark.parametrize('fault', ['page', 'cut', 'busy'])
def test_a_bad_download_is_never_cached(mirror, fault):
  mirror.fault = fault
  folder = os.path.join('downloads', 'manual', 'mnist')
  with pytest.raises(InputError, match=f'(?s)Cannot get.*{folder}.*=sample'):
    load('mnist')
  mirror.fault = None
  assert len(load('mnist')[0]) == 40


@pytest.mark.parametrize('name', ['mnist', 'fashion_mnist', 'kmnist'])
def test_the_catalogue_equals_tfdss(name):
  if not (tfds := importlib.util.find_spec('tensorflow_datasets')):
    pytest.skip('needs tensorflow-datasets')
  path = pathlib.Path(tfds.origin).with_name('url_checksums') / f'{name}.txt'
  theirs = {
    (url, int(size), sha256) for url, size, sha256, _ in np.loadtxt(path, str)
  }
  url, *files = downloads.CATALOGUE[name]
  assert {(url + file.name, file.size, file.sha256) for file in files} == theirs
  for file, stem in zip(files, STEMS.values(), strict=True):
    assert file.name.startswith(stem)


def test_the_original_files_pass_the_checksums(tmp_path, monkeypatch):
  original = helpers.ROOT.parent / 'shared' / 'mnist'
  if len(list(original.glob('*.gz'))) != 4:
    pytest.skip('needs the original MNIST files in ../shared/mnist')
  monkeypatch.setenv('TFDS_DATA_DIR', str(tmp_path))
  monkeypatch.setattr('pooch.create', None)
  shutil.copytree(original, tmp_path / 'downloads' / 'manual' / 'mnist')
  assert list(map(len, load('mnist'))) == [60_000, 10_000]


def test_without_tfds_it_says_what_to_install(monkeypatch):
  monkeypatch.setitem(sys.modules, 'tensorflow', None)
  with pytest.raises(InputError, match='pip install -r requirements-tfds.txt'):
    load('tfds:mnist')
