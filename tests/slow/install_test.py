"""Each way in, from outside the checkout and in a fresh environment.

Installing dependencies is the one thing here that uses the package index.
"""

import os
import re
import shutil
import sys

import pytest

import helpers
from helpers import shell

pytestmark = pytest.mark.slow

# Flax's root configuration turns warnings into errors.
FLAX_PYPROJECT = '[tool.pytest.ini_options]\nfilterwarnings = ["error"]\n'
# For time's sake, the long tests of what others also touch run only once in CI.
MOST = ('-k "not (slow or exactness_test or cases_test or property_test or '
        'fork_test or budget_test or compare_test)"')
SHORT = '--config=quick --config.max_updates=1 --config.trace_every=0'


def test_wheel_and_git_installs(repository, tmp_path):
  shell(f'{sys.executable} -m build --wheel -o dist {repository}', tmp_path)
  shell(f'{sys.executable} -m venv env', tmp_path)
  for source in 'dist/*.whl', f'git+file://{repository}':
    shell('env/bin/pip uninstall -qy gradaccum', tmp_path)
    shell(f'env/bin/pip install -q --no-compile {source}', tmp_path)
    [packages] = tmp_path.glob('env/lib/*/site-packages')
    [record] = packages.glob('gradaccum-*.dist-info/RECORD')
    tops = {re.split('[/-]', line)[0] for line in record.read_text().split()}
    assert tops == {'gradaccum', '..'}  # The latter is the command.
    assert 'Test accuracy' in shell(
        f'env/bin/gradaccum --workdir=run {SHORT}', tmp_path)


def test_inside_flaxs_examples_on_the_newest_versions(repository, tmp_path):
  python = os.environ.get('NEWEST_PYTHON', sys.executable)
  (tmp_path / 'pyproject.toml').write_text(FLAX_PYPROJECT)
  example = tmp_path / 'examples' / 'gradaccum'
  [copy] = [
      block for block in helpers.code_blocks('docs/reference.md', 'sh')
      if 'examples/gradaccum' in block]
  shell(f'FLAX={tmp_path}\n{copy}', repository)
  shell(f'{python} -m venv env && '
        f'grep -v tensorboardX {example}/requirements.txt > needs.txt && '
        'env/bin/pip install -q -r needs.txt pytest', tmp_path)
  out = shell(f'../../env/bin/python main.py --workdir=run {SHORT}', example)
  assert 'writes no TensorBoard events' in out

  pytest_ = 'JAX_NUMPY_RANK_PROMOTION=raise env/bin/pytest examples/gradaccum'
  for archive in example.glob('tests/released/*.zip'):
    archive.unlink()
  assert ' skipped' in shell(
      f'XLA_FLAGS={helpers.HURRY} {pytest_} {MOST}', tmp_path)
  shutil.copytree(repository, example, dirs_exist_ok=True)  # The whole folder.
  out = shell(f'{pytest_} -k "sum_is_divided or test_bad_config"', tmp_path)
  assert f'rootdir: {tmp_path}\n' in out


def test_lowest_declared_versions(repository, tmp_path):
  if sys.version_info[:2] != (3, 11):
    pytest.skip('the lowest versions are those for Python 3.11')
  pins = (repository / 'requirements.txt').read_text().replace('>=', '==')
  # The core runs on these versions of JAX and Flax in notebook_test.py.
  tests = ' '.join(f'tests/{name}_test.py' for name in (
      'run/train', 'run/resume', 'mnist/download', 'mnist/data'))
  # This Matplotlib uses names that today's pyparsing has deprecated.
  (tmp_path / 'lowest.txt').write_text(f'{pins}pyparsing<3.3\n')
  shell(f'make test PYTHON={sys.executable} VENV={tmp_path}/env '
        f'PIP_FLAGS=-c{tmp_path}/lowest.txt TESTS="{tests}"', repository)
