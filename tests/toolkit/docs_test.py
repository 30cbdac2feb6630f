"""The docs' snippets run, and print what their comments say."""

import importlib.util
import re

import pytest

import helpers


def test_snippets(capsys):
  """slow/gpu_test.py has those of the page on memory."""
  assert helpers.run_snippets('docs/optax.md', capsys)


def test_the_reference_trains_a_model(capsys):
  scope = helpers.run_snippets('docs/toolkit.md', capsys)
  args = [scope[name] for name in ('model', 'optimizer', 'batch')]
  first, second = (scope['step'](*args) for _ in range(2))
  assert second < first


@pytest.mark.parametrize(
  'graph_updates', ['true', pytest.param('false', marks=pytest.mark.slow)]
)
def test_recipes_equal_the_whole_batch(graph_updates):
  """Some of them need several devices, hence the subprocess."""
  blocks = helpers.code_blocks('docs/recipes.md', 'python')
  assert all('same(' in block for block in blocks) and len(blocks) > 14
  if not importlib.util.find_spec('equinox'):  # Flax's own tests lack it.
    blocks = [block for block in blocks if 'equinox' not in block]

  code = '\n'.join(blocks)
  result = helpers.python(
    '-W',
    'error',
    '-c',
    code,
    JAX_NUM_CPU_DEVICES='4',
    NNX_GRAPH_UPDATES=graph_updates,
  )
  assert result.stdout.splitlines() == re.findall(r'print\(.*\)  # (.*)', code)


def test_every_step_in_the_recipes_donates():
  code = '\n'.join(helpers.code_blocks('docs/recipes.md', 'python'))
  steps = re.findall(r'.*\bjit\b.*', code)
  assert steps and all('donate_argnums' in step for step in steps)


def test_links_lead_somewhere():
  helpers.page('README.md')
  for path in helpers.ROOT / 'README.md', *helpers.ROOT.glob('docs/*.md'):
    for file, anchor in re.findall(
      r'\]\((?!http)([^)#]*)#?([^)]*)\)', path.read_text()
    ):
      target = path.parent / file if file else path
      assert target.exists(), (path, file)
      if anchor:
        titles = re.findall(r'^#+ (.*)', target.read_text(), re.M)
        assert anchor in [
          re.sub(r'[^\w -]', '', title.lower()).replace(' ', '-')
          for title in titles
        ], (path, anchor)
