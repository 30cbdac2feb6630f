"""Imports point one way, and the package is quick to import."""

import ast
import importlib

import pytest

import helpers

# What each part of the package may import of the project.
CORE = {'gradient', '_moved'}
ALLOWED = {
    'gradient.py': set(), 'baselines.py': CORE,
    'parallel.py': CORE | {'errors'}, 'measure/*.py': CORE | {'measure'},
    'mnist/*.py': CORE | {'errors', 'parallel', 'mnist', '_conv'},
    'run/*.py': CORE | {'errors', 'parallel', 'mnist', 'measure', 'run'}}
LIVE = [
    path for path in (helpers.ROOT / 'gradaccum').rglob('*.py')
    if '_released' not in path.parts]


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
    # Comparing may be asked of a released train.py.
    released = {'_released'} if path.name == '_compare.py' else set()
    assert parts_used(path.read_text()) <= ALLOWED[pattern] | released, path


def test_control_an_import_the_wrong_way_is_found():
  source = 'import train\ndef f():\n  from gradaccum import data'
  assert parts_used(source) == {'train', 'data'}


def private_names_used(source):
  """Returns the underscore names that it takes from modules of the package."""
  modules = {path.stem for path in LIVE} | {'_released', '_adapter'}
  names = {x for x in imported(source) if x.startswith('gradaccum')}
  known = {name.rpartition('.')[2] for name in names}
  used = known | {
      node.attr for node in ast.walk(ast.parse(source))
      if isinstance(node, ast.Attribute)
      and getattr(node.value, 'id', '') in known}
  return {x for x in used - modules if x[0] == '_' and x[:2] != '__'}


def test_no_module_uses_an_underscore_name_of_another():
  for path in *LIVE, helpers.ROOT / 'train.py':
    assert not private_names_used(path.read_text()), path
  control = 'from gradaccum import gradient, _moved\ngradient._add()'
  assert private_names_used(control) == {'_add'}


def test_train_py_is_short():
  assert (helpers.ROOT / 'train.py').read_text().count('\n') <= 230


def test_measure_knows_nothing_of_mnist_or_configs():
  for path in (helpers.ROOT / 'gradaccum' / 'measure').glob('*.py'):
    for word in 'mnist', 'config', 'workdir', 'dense2':
      text = path.read_text().lower().replace('no valid config', '')  # XLA's.
      assert word not in text, path


def test_importing_the_package_loads_no_library():
  code = 'import sys, gradaccum; print("jax" in sys.modules)'
  assert helpers.python('-c', code).stdout == 'False\n'


def test_an_old_path_gives_the_same_module():
  old, new = map(
      importlib.import_module, ('gradaccum.data', 'gradaccum.mnist.data'))
  assert old is new
