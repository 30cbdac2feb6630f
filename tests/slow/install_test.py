"""Each way in, from outside the checkout and in a fresh environment.

Installing dependencies is the one thing here that uses the package index.
"""

import os
import re
import sys

import pytest

import helpers
from helpers import shell

pytestmark = pytest.mark.slow

# Flax's root configuration turns warnings into errors.
FLAX_PYPROJECT = '[tool.pytest.ini_options]\nfilterwarnings = ["error"]\n'
HURRY = f'XLA_FLAGS={helpers.HURRY}'
SHORT = '--config=quick --config.max_updates=1 --config.trace_every=0'


def test_wheel_and_git_installs(repository, tmp_path, tiny):
  shell(f'{sys.executable} -m build --wheel -o dist {repository}', tmp_path)
  packages = helpers.overlay(tmp_path)
  pip = 'env/bin/python -m pip'
  for source in 'dist/*.whl', f'git+file://{repository}':
    shell(f'{pip} uninstall -qy gradaccum\n{pip} install -q {source}', tmp_path)
    [record] = packages.glob('gradaccum-*.dist-info/RECORD')
    tops = {re.split('[/-]', line)[0] for line in record.read_text().split()}
    assert tops == {'gradaccum', '..'}  # The latter is the command.
    assert 'Test accuracy' in shell(
      f'{HURRY} env/bin/gradaccum --workdir=run {SHORT} '
      f'--config.dataset={tiny if "git" in source else "sample"}',
      tmp_path,
    )
  extras = re.findall(
    'Provides-Extra: (.*)', record.with_name('METADATA').read_text()
  )
  assert {'tfds', 'gpu-compiler'} <= set(extras)


def test_inside_flaxs_examples_on_the_newest_versions(repository, tmp_path):
  python = os.environ.get('NEWEST_PYTHON', sys.executable)
  (tmp_path / 'pyproject.toml').write_text(FLAX_PYPROJECT)
  example = helpers.copy_for_flax(repository, tmp_path)
  shell(
    f'{python} -m venv env && '
    f'grep -v tensorboardX {example}/requirements.txt > needs.txt && '
    'env/bin/pip install -q -r needs.txt pytest',
    tmp_path,
  )

  readmes = helpers.page('README.md') + (example / 'README.md').read_text()
  commands = re.findall('python main.py[^#\n]*', readmes)
  assert len(commands) == 5
  for command in commands:
    assert 'Test accuracy' in shell(
      f'{HURRY} ../../env/bin/{command} --config.dataset=sample '
      '--config.max_updates=1 --config.trace_every=0',
      example,
    )

  pytest_command = (
    f'{HURRY} JAX_NUMPY_RANK_PROMOTION=raise {tmp_path}/env/bin/pytest'
  )
  out = shell(f'{pytest_command} examples/gradaccum', tmp_path)
  assert f'rootdir: {tmp_path}\n' in out

  # For time's sake, only some of our own tests run on these versions.
  some = (
    'readme_test or data_test or resuming_equals or first_table or a_peak_is '
    'or 0e4e90c or writes_its or hands_back or batches_of_padding'
  )
  shell(
    f'{pytest_command} -W error tests/*_test.py -m "not slow" -k "{some}"',
    repository,
  )


def test_lowest_declared_versions(repository, tmp_path):
  if sys.version_info[:2] != (3, 11):
    pytest.skip('the lowest versions are those for Python 3.11')
  pins = (repository / 'requirements.txt').read_text().replace('>=', '==')
  # This Matplotlib uses names that today's pyparsing has deprecated.
  (tmp_path / 'lowest.txt').write_text(f'{pins}pyparsing<3.3\npytest\n')
  shell(
    f'{sys.executable} -m venv env && '
    'env/bin/pip install -q --no-compile -r lowest.txt',
    tmp_path,
  )
  # More runs on these versions of JAX and Flax in notebook_test.py.
  some = 'unbroken or folder_name or damaged or downloads or test_flags'
  shell(
    f'{HURRY} {tmp_path}/env/bin/pytest -q tests/*_test.py -k "{some}"',
    repository,
  )
