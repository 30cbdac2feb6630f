"""What was released keeps working. make_fixture.py packs the reference."""

import functools
import importlib
import json
import pathlib
import shutil

from ml_collections import ConfigDict
import numpy as np
import pytest

from gradaccum import accumulation
from gradaccum import checkpoints
from gradaccum import workdir
import helpers
import surface
import train

NAMES = {'43d93a8': 172, '7fe40d1': 161}  # How many each release offered.


@pytest.fixture(params=NAMES)
def release(request, tmp_path, monkeypatch):
  archive = pathlib.Path(__file__).with_name(f'{request.param}.zip')
  if not archive.exists():
    pytest.skip('the released files were not copied')
  folder = tmp_path / request.param
  shutil.unpack_archive(archive, folder)
  monkeypatch.chdir(folder)
  return folder


def still_takes(old, new):
  """Whether every call that fitted the old arguments fits the new ones."""
  added = [a for a in new[len(old):] if not a[1].startswith('VAR')]
  kept = [
      a == b or (a[:2] == b[:2] and a[2] == 'required')
      for a, b in zip(old, new, strict=False)]
  return sum(kept) == len(old) and all(a[2] != 'required' for a in added)


def test_every_name_imports_and_takes_its_arguments(release):
  api = json.loads((release / 'api.json').read_text())
  assert sum(map(len, api.values())) == NAMES[release.name]
  for module, names in api.items():
    for name, old in names.items():
      value = functools.reduce(
          getattr, name.split('.'), importlib.import_module(module))
      assert old is None or still_takes(old, surface.arguments(value)), name


@pytest.mark.parametrize('changed', [
    lambda a: 0, lambda b, a=1: 0, lambda a, b: 0, lambda a, b=2: 0,
    lambda a, *, b=1: 0, lambda a, b=1, *, c: 0])
def test_control_changed_arguments_are_noticed(changed):
  old = surface.arguments(lambda a, b=1: 0)
  assert not still_takes(old, surface.arguments(changed))


def assert_ends_as_the_release_did(release, name):
  arrays = checkpoints.load(release / name / 'checkpoints')
  with np.load(release / f'{name}.npz') as expected:
    assert set(arrays) == set(expected)
    for key in expected:
      np.testing.assert_allclose(arrays[key], expected[key], 1e-5, 1e-6, key)
  for ours, theirs in zip(
      helpers.lines(release / name / 'metrics.jsonl'),
      helpers.lines(release / f'{name}.jsonl'), strict=True):
    theirs['examples_per_second'] = ours['examples_per_second']
    assert ours == pytest.approx(theirs, rel=1e-5)


def stored_config(path):
  stored = json.loads((path / 'config.json').read_text())
  return ConfigDict(stored | {'resume': True, 'max_updates': -1})


@pytest.mark.parametrize(
    'name', ['plain', pytest.param('lr[0.1]', marks=pytest.mark.slow)])
def test_its_workdirs_load_and_resume_to_the_same_weights(release, name):
  assert workdir.load_model(name).dense2.bias[...].any()
  train.train_and_evaluate(stored_config(release / name), name)
  assert_ends_as_the_release_did(release, name)


@pytest.mark.slow
def test_its_main_train_and_configs_run_over_todays_package(release):
  (release / 'gradaccum').symlink_to(helpers.ROOT / 'gradaccum')
  run = functools.partial(
      helpers.python, 'main.py', '--config=quick', cwd=release, PYTHONPATH='')
  flags = helpers.flags(stored_config(release / 'plain'))
  resumed = run('--workdir=plain', *flags)
  assert 'Test accuracy' in resumed.stdout and not resumed.stderr
  assert_ends_as_the_release_did(release, 'plain')
  assert 'update 1:' in run('--workdir=anew', *flags).stdout
  assert (release / 'anew' / 'trace.png').exists()


@pytest.mark.parametrize(
    'page', ['optax', 'memory', 'how-it-works', 'reference'])
@pytest.mark.slow
def test_its_doc_snippets_run(release, page, capsys, monkeypatch):
  shutil.copytree('plain', 'runs/quick')
  shutil.copy(accumulation.__file__, release / 'accumulation.py')
  monkeypatch.syspath_prepend(release)
  path = release / 'docs' / f'{page}.md'
  if (release.name, page) == ('7fe40d1', 'reference'):  # The rest need files.
    path.write_text(path.read_text().partition('## Stopping')[2])
  assert helpers.run_snippets(path, capsys)
