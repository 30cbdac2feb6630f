"""Imports point one way, and the checks need only NumPy."""

import shutil

import pytest

import helpers

PACKAGE = helpers.ROOT / 'gradaccum'


def loaded_by(code, cwd=helpers.ROOT):
  """Returns the modules that a fresh Python holds after running the code."""
  code = f'{code}\nimport sys; print(*sys.modules)'
  return set(helpers.python('-c', code, cwd=cwd, PYTHONPATH='').stdout.split())


def test_importing_the_package_loads_no_library():
  assert not loaded_by('import gradaccum') & {'jax', 'flax', 'numpy'}


def test_the_checks_need_only_numpy():
  loaded = loaded_by(
    'import numpy; from gradaccum import check, check_training\n'
    'report = check(lambda g, k: k * g.mean(), numpy.arange(1., 5), 2)\n'
    'assert report.cause == "weighting"'
  )
  assert 'numpy' in loaded and not loaded & {'jax', 'flax', 'optax', 'psutil'}


def test_the_toolkit_needs_nothing_of_the_example():
  loaded = loaded_by('from gradaccum import *')
  assert 'gradaccum.measure.watch' in loaded
  assert not loaded & {'train', 'models', 'input_pipeline', 'support'}


@pytest.mark.parametrize('name', ['conv', 'multisteps'])
def test_a_file_to_take_away_imports_alone(tmp_path, name):
  shutil.copy(PACKAGE / f'{name}.py', tmp_path)
  loaded = loaded_by(f'import {name}', cwd=tmp_path)
  assert name in loaded and not loaded & {'gradaccum', 'flax'}
