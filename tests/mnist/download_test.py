"""Downloads from a server on loopback, the cache, and the catalogue."""

import gzip
import hashlib
import http.server
import importlib.util
import os
import pathlib
import signal
import socket
import sys
import threading
import time
import types

import numpy as np
import pytest

from gradaccum.errors import InputError
from gradaccum.mnist import data
from gradaccum.mnist import download
from gradaccum.mnist import formats
import helpers


@pytest.fixture(autouse=True)
def _data_dir(tmp_path, monkeypatch):
  monkeypatch.setenv('TFDS_DATA_DIR', str(tmp_path))
  monkeypatch.setenv('no_proxy', '127.0.0.1')


@pytest.fixture
def mirror(tiny, monkeypatch):
  """Serves the tiny data set, and lists it in the catalogue as MNIST."""
  with np.load(tiny) as arrays:
    files = {
        f'{stem}-idx{arrays[name].ndim}-ubyte.gz':
            gzip.compress(helpers.idx(arrays[name]))
        for name, stem in formats.NAMES.items()}
  site = types.SimpleNamespace(files=files, fault=None, requests=0)
  over = threading.Event()

  class Handler(http.server.BaseHTTPRequestHandler):

    def do_GET(self):
      site.requests += 1
      body = b'<html>' if site.fault == 'page' else files[self.path[1:]]
      self.send_response(503 if site.fault == 'busy' else 200)
      self.send_header('Content-Length', str(len(body)))
      self.end_headers()
      self.wfile.write(body if site.fault in (None, 'page') else body[:-9])
      if site.fault == 'ctrl-c':
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
      if site.fault in ('stall', 'ctrl-c'):
        over.wait(60)

    def log_message(self, *_):
      pass

  with http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler) as server:
    catalogue = [
        download.File(f'http://127.0.0.1:{server.server_port}/{name}',
                      len(body), hashlib.sha256(body).hexdigest())
        for name, body in files.items()]
    monkeypatch.setattr(download, 'catalogue', lambda _: catalogue)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield site
    over.set()
    server.shutdown()


def test_downloads_once_then_uses_the_cache(mirror, tiny, capfd):
  first = data.load('mnist')
  asked = mirror.requests
  second = data.load('mnist')
  assert mirror.requests == asked >= 4
  for loaded in first, second:
    assert (loaded[1].images == data.load(tiny)[1].images).all()
  assert capfd.readouterr().err == ''


@pytest.mark.parametrize('terminal', [True, False])
def test_a_terminal_gets_a_bar_and_a_pipe_a_line(
    mirror, capsys, monkeypatch, terminal):
  monkeypatch.delitem(sys.modules, 'ipykernel', raising=False)
  monkeypatch.setattr(sys.stdout, 'isatty', lambda: terminal)
  data.load('mnist')
  out = capsys.readouterr().out
  assert out.count('Downloading') == 4
  assert ('100%|' in out) == ('\r' in out) == terminal


@pytest.mark.parametrize('layout', ['mnist', '.'])  # TFDS's, and its older one.
def test_what_tfds_downloaded_is_found_and_verified(mirror, tmp_path, layout):
  folder = tmp_path / 'downloads' / layout
  folder.mkdir(parents=True)
  for i, body in enumerate(mirror.files.values()):
    (folder / f'renamed{i}.gz').write_bytes(body)
  assert len(data.load('mnist')[0]) == 40
  assert mirror.requests == 0

  damaged = folder / 'renamed0.gz'
  damaged.write_bytes(damaged.read_bytes()[::-1])
  assert len(data.load('mnist')[0]) == 40
  assert mirror.requests == 1


@pytest.mark.parametrize('fault', ['page', 'cut', 'busy'])
def test_a_bad_download_is_never_cached(mirror, fault):
  mirror.fault = fault
  with pytest.raises(InputError, match='(?s)Cannot get mnist.*manual'):
    data.load('mnist')
  mirror.fault = None
  assert len(data.load('mnist')[0]) == 40


def test_a_stalled_download_is_given_up(mirror, monkeypatch):
  mirror.fault = 'stall'
  monkeypatch.setattr(download, 'STALL_SECONDS', 0.5)
  with pytest.raises(InputError, match='stalled for 0.5 s'):
    data.load('mnist')


def test_one_ctrl_c_ends_a_stalled_download(mirror, tmp_path):
  mirror.fault = 'ctrl-c'
  before = set(threading.enumerate())
  with pytest.raises(KeyboardInterrupt):
    data.load('mnist')
  assert all(thread.daemon for thread in set(threading.enumerate()) - before)
  assert not helpers.snapshot(tmp_path)


def test_files_put_by_hand_are_used_and_verified(mirror, tmp_path):
  manual = tmp_path / 'downloads' / 'manual' / 'mnist'
  manual.mkdir(parents=True)
  for name, body in mirror.files.items():
    (manual / name).write_bytes(body)
  assert len(data.load('mnist')[0]) == 40
  assert mirror.requests == 0
  (manual / name).write_bytes(body[:-1])
  with pytest.raises(InputError, match='wrong checksum'):
    data.load('mnist')
  assert (manual / name).read_bytes() == body[:-1]


def test_a_name_lookup_that_hangs_is_given_up(mirror, monkeypatch):
  over = threading.Event()

  def hang(*_):
    over.wait(10)
    raise socket.gaierror

  monkeypatch.setattr(socket, 'getaddrinfo', hang)
  monkeypatch.setattr(download, 'ANSWER_SECONDS', 0.2)
  start = time.monotonic()
  with pytest.raises(InputError, match='no network'):
    data.load('mnist')
  over.set()
  assert time.monotonic() - start < 5


@pytest.mark.parametrize('name, listens', [
    ('mnist', False), ('mnist', True), ('fashion_mnist', False),
    ('kmnist', False)])
def test_without_a_network_it_names_the_ways_out(name, listens, monkeypatch):
  monkeypatch.setattr(download, 'ANSWER_SECONDS', 0.3)
  with socket.socket() as proxy:  # It refuses, or never answers.
    proxy.bind(('127.0.0.1', 0))
    if listens:
      proxy.listen()
    for variable in 'http_proxy', 'https_proxy':
      monkeypatch.setenv(variable, f'http://127.0.0.1:{proxy.getsockname()[1]}')
    folder = os.path.join('downloads', 'manual', name)
    with pytest.raises(InputError, match=f'(?s)no network.*{folder}.*=sample'):
      data.load(name)


@pytest.mark.parametrize('name', data.NAMES[1:])
def test_the_catalogue_equals_tfdss(name):
  # Read as files: imported, TFDS may look for a cloud's services.
  if not (tfds := importlib.util.find_spec('tensorflow_datasets')):
    pytest.skip('needs tensorflow-datasets')
  path = pathlib.Path(tfds.origin).with_name('url_checksums') / f'{name}.txt'
  lines = map(str.split, path.read_text().splitlines())
  theirs = [(url, int(size), sha256) for url, size, sha256, _ in lines]
  assert download.catalogue(name) == theirs and len(theirs) == 4


def test_the_original_files_pass_the_checksums(tmp_path, monkeypatch):
  original = helpers.ROOT.parent / 'shared' / 'mnist'
  if len(list(original.glob('*.gz'))) != 4:
    pytest.skip('needs the original MNIST files in ../shared/mnist')
  monkeypatch.setattr(download.requests, 'get', pytest.fail)
  (tmp_path / 'downloads' / 'manual').mkdir(parents=True)
  (tmp_path / 'downloads' / 'manual' / 'mnist').symlink_to(original)
  assert list(map(len, data.load('mnist'))) == [60_000, 10_000]
