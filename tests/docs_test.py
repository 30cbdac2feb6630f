"""The docs' snippets run, and print what their comments say."""

import re

import pytest

from gradaccum.run import validation
import helpers


@pytest.mark.parametrize('page', ['optax.md', 'memory.md', 'how-it-works.md'])
def test_snippets(page, capsys):
  scope = {}
  for block in helpers.code_blocks(f'docs/{page}', 'python'):
    if 'import accumulation' in block.splitlines():
      continue  # accumulation_test.py runs it beside a copy of that file.
    exec(block, scope)
    promised = re.findall(r'print\(.*\)  # (.*)', block)
    assert capsys.readouterr().out.splitlines() == promised
  assert scope


def test_reference_lists_every_config_key():
  helpers.code_blocks('docs/reference.md', 'sh')  # Skips if it is not there.
  text = (helpers.ROOT / 'docs' / 'reference.md').read_text()
  assert [key for key in validation.KEYS if f'`{key}`' not in text] == []
