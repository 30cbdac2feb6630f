"""`make flax-example`. slow/install_test.py runs the copy's commands."""

import subprocess
import sys

import pytest

import helpers


def make(destination):
  command = [
    'make',
    'flax-example',
    f'PYTHON={sys.executable}',
    f'DEST={destination}',
  ]
  return subprocess.run(
    command, cwd=helpers.ROOT, capture_output=True, text=True
  )


@pytest.fixture(scope='module')
def copy(tmp_path_factory):
  path = tmp_path_factory.mktemp('flax') / "Flax's $HOME" / 'gradaccum'
  assert make(path).returncode == 0
  return path


def test_every_link_leads_somewhere(copy):
  pages = [*copy.rglob('*.md'), *copy.rglob('*.ipynb')]
  assert len(pages) == 3
  for page in pages:
    assert helpers.dead_links(page) == []


def test_every_source_file_has_a_licence_header(copy):
  sources = list(copy.rglob('*.py'))
  assert copy / 'train.py' in sources
  for source in sources:
    assert 'SPDX-License-Identifier: Apache-2.0' in source.read_text()[:300]


def test_it_has_neither_the_toolkit_nor_our_own_tests(copy):
  folders = {path.name for path in copy.iterdir() if path.is_dir()}
  assert folders == {'configs', 'docs', 'notebooks', 'support'}
  assert [path.name for path in copy.rglob('*_test.py')] == [
    'accumulation_test.py'
  ]


def test_a_folder_that_has_files_is_left_alone(tmp_path):
  (tmp_path / '.mine').write_text('mine')
  result = make(tmp_path)
  assert result.returncode != 0
  assert 'has files' in result.stderr
  assert helpers.snapshot(tmp_path) == {tmp_path / '.mine': b'mine'}


def test_without_a_folder_it_says_how_to_name_one():
  assert 'DEST=' in make('').stderr
