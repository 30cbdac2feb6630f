"""Other people's systems, each through a stand-in for what it lacks."""

import errno
import json
import os
import pathlib
import shutil
import sys
import tempfile

import numpy as np
import pytest

from gradaccum.errors import InputError
from gradaccum.measure import room
from gradaccum.run import console
import helpers
import train

RELEASES = sorted(helpers.ROOT.glob('tests/released/*.zip'))
# Runs main.py as Python 3.15 would, with a job that prints what it was given.
MAIN = """
import importlib.machinery, json, runpy, sys
import jax
import train

def report(config, workdir):
  jax.jit(lambda x: x + 1)(1)
  caches = jax.config.jax_persistent_cache_enable_xla_caches
  print(json.dumps({**config, 'xla_caches': caches}))

train.train_and_evaluate = report
importlib.machinery.SourceFileLoader.load_module = None
runpy.run_path('main.py', run_name='__main__')
"""


@pytest.fixture
def no_links(monkeypatch):
  """As on Windows, and on mounts that have no links and no permissions."""
  def refuse(*_, **__):
    raise OSError(errno.EPERM, 'A required privilege is not held')

  for name in 'symlink', 'link', 'chmod':
    monkeypatch.setattr(os, name, refuse)


def run(tiny, path, max_updates):
  config = helpers.make_config(
      tiny, max_updates=max_updates, resume=True, trace_every=0,
      accumulation='none')
  return train.train_and_evaluate(config, path)


@pytest.fixture(scope='module')
def saved(tiny, tmp_path_factory):
  path = tmp_path_factory.mktemp('saved')
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(train, 'create_model', helpers.small_model)
    run(tiny, path, 1)
  return path


@pytest.fixture
def copy(saved, tmp_path):
  return shutil.copytree(saved, tmp_path / 'run')


def test_a_run_saves_resumes_and_loads_without_links(
    tiny, tmp_path, small_model, no_links, capsys):
  unbroken = run(tiny, tmp_path / 'unbroken', 3)
  path = tmp_path / 'lr[0.1]'
  for updates in 1, 2, 3:
    run(tiny, path, updates)
  assert 'Resuming after update 2' in capsys.readouterr().out
  assert sorted(os.listdir(path / 'checkpoints')) == ['2', '3']
  assert helpers.gap(train.load_model(path), unbroken) == 0


@pytest.mark.parametrize('release', RELEASES, ids=lambda path: path.stem)
def test_released_checkpoints_load_without_links(
    release, tmp_path, no_links, monkeypatch):
  shutil.unpack_archive(release, tmp_path)
  monkeypatch.chdir(tmp_path)
  before = helpers.snapshot(tmp_path)
  for name in 'plain', 'lr[0.1]':
    assert train.load_model(name).dense2.bias[...].any()  # It starts at zero.
  assert helpers.snapshot(tmp_path) == before


def test_brackets_in_the_temporary_folder(
    tiny, copy, tmp_path, small_model, monkeypatch):
  scratch = tmp_path / 'user[1]'
  scratch.mkdir()
  monkeypatch.setattr(tempfile, 'tempdir', str(scratch))
  model = run(tiny, copy, 2)
  assert helpers.gap(train.load_model(copy), model) == 0
  assert not list(scratch.iterdir())


def test_a_save_that_breaks_off_costs_no_checkpoint(
    tiny, saved, copy, small_model, monkeypatch):
  def write(path, *args, open_file=pathlib.Path.open, **kwargs):
    if path.name == 'manifest.ocdbt' and args == ('wb',):
      raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return open_file(path, *args, **kwargs)

  with monkeypatch.context() as patch:
    patch.setattr(pathlib.Path, 'open', write)
    with pytest.raises(InputError, match='disk is full'):
      run(tiny, copy, 2)
  assert helpers.gap(train.load_model(copy), train.load_model(saved)) == 0

  run(tiny, copy, 3)
  assert sorted(os.listdir(copy / 'checkpoints')) == ['1', '3']


def test_damage_to_any_file_is_harmless_or_named(copy, small_model):
  folder, rng = copy / 'checkpoints', np.random.default_rng(0)
  intact, named = train.load_model(copy), 0
  for path, body in sorted(helpers.snapshot(folder).items()):
    for at in rng.integers(len(body), size=2) if body else []:
      flipped = body[:at] + bytes([body[at] ^ 1]) + body[at + 1:]
      for damaged in flipped, body[:at]:
        path.write_bytes(damaged)
        try:
          assert helpers.gap(train.load_model(copy), intact) == 0
        except InputError as error:
          assert 'is damaged' in str(error)
          named += 1
    path.write_bytes(body)
  assert named >= 4


def test_the_command_with_colons_python_315_and_a_bad_cache(
    tmp_path, monkeypatch):
  config = tmp_path / 'C:' / 'work' / 'mine.py'
  config.parent.mkdir(parents=True)
  config.write_text(
      'import ml_collections\n'
      'def get_config(arg=None):\n'
      '  return ml_collections.ConfigDict({"arg": arg})')
  monkeypatch.delenv('JAX_COMPILATION_CACHE_DIR')

  for suffix, arg in ('', None), (':D:/data', 'D:/data'):
    result = helpers.python(
        '-W', 'error', '-c', MAIN, f'--workdir={tmp_path}', '--config.seed=7',
        f'--config={config}{suffix}',
        XDG_CACHE_HOME=str(config),  # No folder can be made inside a file.
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS='0')
    given = json.loads(result.stdout)
    assert (given['arg'], given['seed'], result.stderr) == (arg, 7, '')
    assert given['xla_caches'] == 'none'


@pytest.mark.parametrize('body, message', [
    ('def get_config():\n  pass', 'must return a ConfigDict, not None'),
    ('def get_config(size):\n  pass', "argument: 'size'")])
def test_a_config_file_that_gives_no_config_is_named(tmp_path, body, message):
  config = tmp_path / 'mine.py'
  config.write_text(body)
  result = helpers.python(
      'main.py', f'--workdir={tmp_path}', f'--config={config}', check=False)
  assert result.stderr.startswith('Error: ')
  assert str(config) in result.stderr and message in result.stderr


@pytest.mark.parametrize('code', [errno.EPIPE, errno.EINVAL])
def test_a_closed_pipe_does_not_stop_a_run(code, tmp_path, monkeypatch):
  def refuse(_):
    raise OSError(code, os.strerror(code))

  with (tmp_path / 'out').open('w') as out, monkeypatch.context() as patch:
    patch.setattr(sys, 'stdout', out)
    with monkeypatch.context() as closed:
      closed.setattr(out, 'write', refuse)
      console.say('lost')
    console.say('goes nowhere')
  assert (tmp_path / 'out').read_text() == ''


@pytest.mark.parametrize('files', [
    ('memory.max', 'memory.current', 'memory.stat'),
    ('memory/memory.limit_in_bytes', 'memory/memory.usage_in_bytes',
     'memory/memory.stat')])
def test_a_containers_limit_bounds_what_is_free(files, tmp_path, monkeypatch):
  monkeypatch.setattr(room, '_CGROUP', tmp_path)
  (tmp_path / 'memory').mkdir()
  cache = 'anon 500\ninactive_file 30\nactive_file 20\ntotal_active_file 20\n'
  for name, text in zip(files, ('1000\n', '700\n', cache), strict=True):
    (tmp_path / name).write_text(text)
  assert room.free_on_host() == 350
  (tmp_path / files[0]).write_text('max\n')
  assert room.free_on_host() > 10**6
