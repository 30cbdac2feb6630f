"""Imports point one way, and the files to take away stand alone."""

import shutil

import pytest

import helpers


def loaded_by(module, cwd=helpers.ROOT):
  """Returns the modules that a fresh Python holds after importing one."""
  code = f'import sys, {module}; print(*sys.modules)'
  return set(helpers.python('-c', code, cwd=cwd, PYTHONPATH='').stdout.split())


def test_importing_the_package_loads_no_library():
  assert not loaded_by('gradaccum') & {'jax', 'flax', 'numpy'}


def test_measuring_needs_nothing_of_the_trainer():
  loaded = loaded_by('gradaccum.measure.plan, gradaccum.measure.watch')
  assert 'gradaccum.gradient' in loaded
  assert not loaded & {'gradaccum.run', 'gradaccum.mnist', 'train'}


@pytest.mark.parametrize('name, unneeded', [
    ('checks', 'jax'), ('conv', 'flax'), ('gradient', 'matplotlib'),
    ('multisteps', 'flax')])
def test_a_file_to_take_away_imports_alone(tmp_path, name, unneeded):
  shutil.copy(helpers.ROOT / 'gradaccum' / f'{name}.py', tmp_path)
  loaded = loaded_by(name, cwd=tmp_path)
  assert name in loaded and not loaded & {'gradaccum', unneeded}
