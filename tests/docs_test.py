"""The docs' snippets run, and print what their comments say."""

import importlib.util
import re

from flax import nnx
import numpy as np
import optax
import pytest

from gradaccum.run import validation
import helpers


@pytest.mark.parametrize('page', ['docs/optax.md', 'docs/memory.md'])
def test_snippets(page, capsys):
  if 'benchmarks.gpt2' in helpers.page(page):
    pytest.importorskip('benchmarks.gpt2')  # Flax's examples get no copy.
  assert helpers.run_snippets(page, capsys)


def readme_batch():
  rng = np.random.default_rng(0)
  return {'x': rng.normal(size=(8, 3)).astype('f'),
          'y': rng.integers(2, size=8),
          'mask': np.array([1, 1, 1, 0, 0, 0, 1, 1], bool)}


def readme_answer():
  code, scope = helpers.code_blocks('README.md', 'python')[0], {}
  assert 'gradaccum' not in code
  exec(code, scope)
  return scope['train_step'], scope['loss_fn']


@pytest.mark.parametrize('k', [1, 4])
def test_the_readmes_answer_makes_the_whole_batchs_update(k):
  (step, loss_fn), batch = readme_answer(), readme_batch()
  first, model = (nnx.Linear(3, 2, rngs=nnx.Rngs(0)) for _ in range(2))
  whole = nnx.value_and_grad(lambda m: loss_fn(m, batch) / 5)(first)

  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
  loss = step(model, optimizer, batch, k)
  moved = optax.tree.sub(nnx.state(first), nnx.state(model))
  assert helpers.gap((loss, moved), whole) < 1e-6


def test_the_readmes_answer_takes_an_integer_mask_of_padding_alone():
  model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
  batch = readme_batch() | {'mask': np.zeros(8, int)}
  assert readme_answer()[0](model, optimizer, batch, 4) == 0
  assert not model.bias[...].any()


def test_the_readmes_answer_carries_the_models_state():
  rngs = nnx.Rngs(0)
  model = nnx.Sequential(
      nnx.BatchNorm(3, momentum=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
  batch, (norm, dropout) = readme_batch(), model.layers
  keys = int(dropout.rngs.count[...])
  readme_answer()[0](model, optimizer, batch, 4)
  assert dropout.rngs.count[...] == keys + 4
  assert helpers.gap(norm.mean[...], batch['x'][6:].mean(0)) < 1e-6


def test_the_readmes_lines_train_a_model(capsys):
  model, batch = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), readme_batch()
  scope = {'model': model, 'batch': batch}
  for block in helpers.code_blocks('README.md', 'python'):
    exec(block, scope)
  assert re.search('(?s)largest arrays.*batch fits.*Pass: all 8 gradients',
                   capsys.readouterr().out)
  first, second = (
      scope['step'](model, scope['optimizer'], batch) for _ in range(2))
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
