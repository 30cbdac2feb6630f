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
import types

import numpy as np
import pytest

import helpers
import input_pipeline
from input_pipeline import load
from support import InputError

CATALOGUE = helpers.ROOT / 'support' / 'catalogue.txt'
STEMS = {
  'x_test': 't10k-images',
  'y_test': 't10k-labels',
  'x_train': 'train-images',
  'y_train': 'train-labels',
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
      self.send_response(503 if site.fault == 'busy' else 200)
      self.send_header('Content-Length', str(len(body)))
      self.end_headers()
      self.wfile.write(body[:-9] if site.fault == 'cut' else body)

    def log_message(self, *_):
      pass

  monkeypatch.setenv('TFDS_DATA_DIR', str(tmp_path))
  monkeypatch.setenv('no_proxy', '127.0.0.1')
  monkeypatch.setattr(input_pipeline, 'SAMPLE', tmp_path / 'sample.npz')
  shutil.copy(tiny, tmp_path / 'sample.npz')
  with http.server.HTTPServer(('127.0.0.1', 0), Handler) as server:
    (tmp_path / 'catalogue.txt').write_text(
      ''.join(
        f'mnist {hashlib.sha256(body).hexdigest()} '
        f'http://127.0.0.1:{server.server_port}/{name}\n'
        for name, body in files.items()
      )
    )
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield site
    server.shutdown()


def test_downloads_once_then_uses_the_cache(mirror):
  for _ in range(2):
    ours, sample = ([*map(vars, load(name))] for name in ('mnist', 'sample'))
    assert helpers.gap(ours, sample) == 0 and mirror.requests == 4


@pytest.mark.parametrize('place', ['manual/mnist', 'mnist', '.'])
def test_files_put_by_hand_or_by_tfds_are_verified(mirror, tmp_path, place):
  (folder := tmp_path / 'downloads' / place).mkdir(parents=True)
  for name, body in mirror.files.items():
    (folder / name).write_bytes(body)
  assert len(load('mnist')[0]) == 40 and mirror.requests == 0

  (folder / name).write_bytes(body[:-1])
  assert len(load('mnist')[0]) == 40 and mirror.requests == 1
  assert (folder / name).read_bytes() == body[:-1]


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
  theirs = [[name, sha256, url] for url, _, sha256, _ in np.loadtxt(path, str)]
  ours = [row for row in np.loadtxt(CATALOGUE, str).tolist() if row[0] == name]
  assert ours == theirs
  for (*_, url), stem in zip(ours, STEMS.values(), strict=True):
    assert stem in url  # The loader relies on this order.


def test_the_original_files_pass_the_checksums(tmp_path, monkeypatch):
  original = helpers.ROOT.parent / 'shared' / 'mnist'
  if len(list(original.glob('*.gz'))) != 4:
    pytest.skip('needs the original MNIST files in ../shared/mnist')
  monkeypatch.setenv('TFDS_DATA_DIR', str(tmp_path))
  monkeypatch.setattr('pooch.retrieve', None)
  shutil.copytree(original, tmp_path / 'downloads' / 'manual' / 'mnist')
  assert list(map(len, load('mnist'))) == [60_000, 10_000]


def test_without_tfds_it_says_what_to_install(monkeypatch):
  monkeypatch.setitem(sys.modules, 'tensorflow', None)
  with pytest.raises(InputError, match='pip install -r requirements-tfds.txt'):
    load('tfds:mnist')
