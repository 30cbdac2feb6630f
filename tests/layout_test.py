"""Imports point one way, and the package is quick to import."""

import ast
import importlib

import pytest

import helpers

# What each part of the package may import of the project.
CORE = {'gradient', '_state', 'accumulation'}
ALLOWED = {
    'gradient.py': set(), '_state.py': {'gradient'}, 'accumulation.py': CORE,
    'parallel.py': CORE | {'errors'}, 'measure/*.py': CORE | {'measure'},
    'mnist/*.py': CORE | {'errors', 'parallel', 'mnist'},
    'run/*.py': CORE | {'errors', 'parallel', 'mnist', 'measure', 'run'}}


def imported(source):
  names = set()
  for node in ast.walk(ast.parse(source)):
    if isinstance(node, ast.Import | ast.ImportFrom):
      prefix = f'{node.module}.' if isinstance(node, ast.ImportFrom) else ''
      names |= {prefix + alias.name for alias in node.names}
  return names


def parts_used(source):
  paths = [name.split('.') for name in imported(source)]
  return {
      path[path[0] == 'gradaccum'] for path in paths
      if path[0] in ('gradaccum', 'train', 'configs', 'main')}


@pytest.mark.parametrize('pattern', ALLOWED)
def test_imports_point_one_way(pattern):
  paths = list((helpers.ROOT / 'gradaccum').glob(pattern))
  assert paths
  for path in paths:
    assert parts_used(path.read_text()) <= ALLOWED[pattern], path


def test_control_an_import_the_wrong_way_is_found():
  source = 'import train\ndef f():\n  from gradaccum import data'
  assert parts_used(source) == {'train', 'data'}


def test_measure_knows_nothing_of_mnist_or_configs():
  for path in (helpers.ROOT / 'gradaccum' / 'measure').glob('*.py'):
    for word in 'mnist', 'config', 'workdir', 'dense2':
      assert word not in path.read_text().lower(), path


def test_importing_the_package_loads_no_library():
  code = 'import sys, gradaccum; print("jax" in sys.modules)'
  assert helpers.python('-c', code).stdout == 'False\n'


def test_an_old_path_gives_the_same_module():
  old, new = map(
      importlib.import_module, ('gradaccum.data', 'gradaccum.mnist.data'))
  assert old is new
