"""What was released keeps working. make_fixture.py packs the reference."""

import functools
import json
import pathlib
import shutil

from ml_collections import ConfigDict
import numpy as np
import pytest

from gradaccum.run import checkpoints
import helpers
import train

RELEASES = *_, LATEST = '43d93a8', '7fe40d1', 'a3c83d0'


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
  archive = pathlib.Path(__file__).with_name(f'{request.param}.zip')
  if not archive.exists():
    pytest.skip('the released files were not copied')
  folder = tmp_path / request.param
  shutil.unpack_archive(archive, folder)
  monkeypatch.chdir(folder)
  return folder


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
  assert train.load_model(name).dense2.bias[...].any()
  train.train_and_evaluate(stored_config(release / name), name)
  assert_ends_as_the_release_did(release, name)


@pytest.mark.slow
@pytest.mark.parametrize('release', [LATEST], indirect=True)
@pytest.mark.parametrize('strategy', helpers.ALL)
def test_its_main_train_and_configs_run_over_todays_package(release, strategy):
  (release / 'gradaccum').symlink_to(helpers.ROOT / 'gradaccum')
  run = functools.partial(
      helpers.python, 'main.py', '--config=quick', cwd=release, PYTHONPATH='')
  config = stored_config(release / 'plain')
  config.accumulation = strategy
  resumed = run('--workdir=plain', *helpers.flags(config))
  assert 'Test accuracy' in resumed.stdout and not resumed.stderr
  assert 'gradients match' in resumed.stdout or strategy == 'none'
  assert_ends_as_the_release_did(release, 'plain')


@pytest.mark.slow
@pytest.mark.parametrize('release', [LATEST], indirect=True)
@pytest.mark.parametrize('page', ['memory', 'how-it-works'])
def test_its_doc_snippets_run(release, page, capsys):
  assert helpers.run_snippets(release / 'docs' / f'{page}.md', capsys)
