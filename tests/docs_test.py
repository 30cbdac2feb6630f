"""The docs' snippets run, and print what their comments say."""

import importlib.util
import re

from flax import nnx
import numpy as np
import optax
import pytest

from gradaccum.run import validation
import helpers


@pytest.mark.parametrize('page', [
    'docs/optax.md', 'docs/memory.md', 'docs/how-it-works.md'])
def test_snippets(page, capsys):
  assert helpers.run_snippets(page, capsys)


def test_the_readmes_lines_train_a_model(capsys):
  model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
  optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
  batch = {'x': np.eye(8, 3, dtype='f'), 'y': np.ones((8, 2), 'f')}
  scope = {'model': model, 'batch': batch}
  for block in helpers.code_blocks('README.md', 'python'):
    exec(block, scope)
  assert re.search('(?s)batch fits.*gradients match', capsys.readouterr().out)
  first, second = (scope['step'](model, optimizer, batch) for _ in range(2))
  assert second < first


@pytest.mark.parametrize(
    'graph_updates', ['true', pytest.param('false', marks=pytest.mark.slow)])
def test_recipes_equal_the_whole_batch(graph_updates):
  """Some of them need several devices, hence the subprocess."""
  blocks = helpers.code_blocks('docs/recipes.md', 'python')
  assert all('same(' in block for block in blocks) and len(blocks) > 14
  if not importlib.util.find_spec('equinox'):  # Flax's own tests lack it.
    blocks = [block for block in blocks if 'equinox' not in block]

  code = '\n'.join(blocks)
  result = helpers.python('-W', 'error', '-c', code, JAX_NUM_CPU_DEVICES='4',
                          NNX_GRAPH_UPDATES=graph_updates)
  assert result.stdout.splitlines() == re.findall(r'print\(.*\)  # (.*)', code)


def test_every_step_in_the_recipes_donates():
  code = '\n'.join(helpers.code_blocks('docs/recipes.md', 'python'))
  steps = re.findall(r'.*\bjit\b.*', code)
  assert steps and all('donate_argnums' in step for step in steps)


def test_reference_lists_every_config_key():
  text = helpers.page('docs/reference.md')
  assert [key for key in validation.KEYS if f'`{key}`' not in text] == []


def test_links_lead_somewhere():
  helpers.page('README.md')
  for path in helpers.ROOT / 'README.md', *helpers.ROOT.glob('docs/*.md'):
    for file, anchor in re.findall(
        r'\]\((?!http)([^)#]*)#?([^)]*)\)', path.read_text()):
      target = path.parent / file if file else path
      assert target.exists(), (path, file)
      if anchor:
        titles = re.findall(r'^#+ (.*)', target.read_text(), re.M)
        assert anchor in [
            re.sub(r'[^\w -]', '', title.lower()).replace(' ', '-')
            for title in titles], (path, anchor)
