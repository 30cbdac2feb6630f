"""Runs the notebooks as Colab would. As a script, stores their outputs."""

import json
import os
import pathlib
import re
import shutil
import sys
import tempfile

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.slow

HERE = pathlib.Path(__file__).parent
NOTEBOOKS = sorted(HERE.parents[1].glob('notebooks/*.ipynb'))
PINS = HERE / 'colab-pins.txt'
CORE = ('tests/gradient_test.py tests/steps_test.py tests/like_flax_test.py '
        'tests/sharding_test.py tests/exactness_test.py tests/docs_test.py '
        'tests/old_jax_test.py tests/measure')
TUTORIAL = HERE.parents[1] / 'notebooks/gradient_accumulation.ipynb'
each = pytest.mark.parametrize('path', NOTEBOOKS, ids=lambda path: path.stem)

# Every cell of the tutorial runs, but on less. Only the trainer keeps the CNN.
SHORTER = {
    'models.CNN(nnx.Rngs(0))': 'models.MLP(nnx.Rngs(0), width=8)',
    'NUM_EPOCHS = 3': 'NUM_EPOCHS = 1',
    'SEEDS = 3': 'SEEDS = 1',
    'sizes = [128, 32, 8, 4, 2]': 'sizes = [128, 2]'}

# Cells that take long, and only call what has run or has tests of its own.
SLOW = r'\bcnn\b|train_and_evaluate\(|wide_plan|_errors\b'

# What the tutorial's prose says of its results.
CONCLUSIONS = """
sgd_large, sgd_split, sgd_small = (x.mean(1) for x in sgd_errors.values())
adam_large, adam_split, *adam_small = (x.mean(1) for x in adam_errors.values())
for large, split, small in [
    (sgd_large, sgd_split, sgd_small),
    *((adam_large, adam_split, x) for x in adam_small)]:
  assert abs(split - large)[:large.argmin() + 1].max() < 0.5, (split, large)
  assert small.min() < large.min() + 0.5, (small, large)
  assert small[-1] > 2 * large[-1], (small, large)
assert sgd_small[sgd_large.argmin()] > 2 * sgd_large.min(), sgd_small

batch_norm, layer_norm = (x.mean(1) for x in norm_errors.values())
assert batch_norm[-1] > 2 * batch_norm[0], batch_norm
assert np.ptp(layer_norm) < 0.5, layer_norm

at_once, *accumulated = wide_plan.rows
peaks = [row['peak'] / at_once['peak'] for row in accumulated]
assert min(peaks) > 0.95 and peaks[0] > 1 and peaks[-1] == max(peaks), wide_plan
assert at_once['peak'] < 0.8 * at_once['peak_not_donated'], wide_plan
"""

# For each exercise: a part of its answer, and what a learner might write there.
# Most of these are the same at every k, so only `reference` can catch them.
WRONG_ANSWERS = [
    ('/ counts.sum()', ['/ k', '/ 7', "/ len(superbatch['mask'])"]),
    ("/ superbatch['mask'].sum()",
     ['', '/ k', '/ 7', "/ superbatch['mask'].size"]),
    ('nnx.LayerNorm', ['partial(nnx.BatchNorm, momentum=0.0)'])]


def execute(notebook, folder, kernel='python3'):
  nbclient.execute(
      notebook, cwd=str(folder), kernel_name=kernel, timeout=900,
      record_timing=False, coalesce_streams=True)
  return notebook


def code_cells(notebook):
  return [cell for cell in notebook.cells if cell.cell_type == 'code']


@each
def test_is_stored_small_with_outputs_and_no_local_paths(path):
  cells = code_cells(nbformat.read(path, 4))
  assert [c.execution_count for c in cells] == list(range(1, len(cells) + 1))
  assert sum(bool(cell.outputs) for cell in cells) > len(cells) / 2
  assert path.stat().st_size < 10**6
  assert not re.search(r'[ "\'(]/(home|root|tmp|work|Users)/', path.read_text())


def set_up_cell():
  [source] = {code_cells(nbformat.read(p, 4))[0].source for p in NOTEBOOKS}
  return source


def test_the_set_up_cell_asks_for_an_upload_or_clones(repository, tmp_path):
  def set_up(name, before, source):
    (tmp_path / name).mkdir()
    probe = 'import gradaccum; print(gradaccum.__file__)'
    cells = list(map(nbformat.v4.new_code_cell, (before, source, probe)))
    execute(nbformat.v4.new_notebook(cells=cells), tmp_path / name)
    assert f'{name}/gradaccum-code' in cells[2].outputs[0].text
    return ''.join(output.text for output in cells[1].outputs)

  uploader = (
      'import os, sys, types\n'
      'def upload():\n'
      f'  os.system("git -C {repository} archive -o $PWD/any.zip HEAD")\n'
      '  return {"any.zip": b""}\n'
      'sys.modules["google.colab"] = types.SimpleNamespace(\n'
      '    files=types.SimpleNamespace(upload=upload))')
  printed = set_up('zip', uploader, set_up_cell())
  assert 'git archive -o gradaccum.zip' in printed
  assert not set_up('git', '', set_up_cell().replace(
      "GIT_URL = ''", f"GIT_URL = 'file://{repository}'"))


def test_the_set_up_cell_keeps_to_the_versions_required(monkeypatch):
  commands = []
  monkeypatch.chdir(HERE.parents[1])
  monkeypatch.setattr('sys.path', [*sys.path])
  monkeypatch.setattr(
      'importlib.metadata.distributions', lambda name: [name] * (name != 'jax'))
  monkeypatch.setattr('subprocess.run', lambda x, check: commands.append(x))
  exec(set_up_cell(), {})
  [[*_, flag, jax]] = commands
  assert flag == '-q' and jax.startswith('jax>=')
  assert jax in pathlib.Path('requirements.txt').read_text().split()


def test_the_tutorial_is_stored_with_the_code_that_train_py_has():
  shown = [
      output.data['text/markdown'].removeprefix('```python\n').rstrip('`')
      for cell in code_cells(nbformat.read(TUTORIAL, 4))
      for output in cell.outputs if 'text/markdown' in output.get('data', ())]
  functions = [x for text in shown for x in text.split('\n\n\n')]
  source = (HERE.parents[1] / 'train.py').read_text()
  assert {'scan_update', 'multisteps_update'} <= set(
      re.findall(r'^def (\w+)', '\n'.join(functions), re.M))
  for function in functions:
    assert f'\n{function.strip()}\n\n\n' in source, 'Run `make notebooks`.'


def test_in_tree_mode_the_tutorial_runs_and_fails_wrong_answers(monkeypatch):
  from helpers import HURRY

  monkeypatch.setenv('NNX_GRAPH_UPDATES', 'false')
  monkeypatch.setenv('XLA_FLAGS', HURRY)
  notebook = read_shortened(TUTORIAL)
  notebook.cells = [
      cell for cell in notebook.cells if not re.search(SLOW, cell.source)]

  wrong = []
  for answer, (part, tries) in zip(
      answers(notebook), WRONG_ANSWERS, strict=True):
    assert answer.count(part) == 1
    wrong += [answer.replace(part, x) for x in tries]
  in_tree_mode = 'import flax; assert not flax.config.nnx_graph_updates'
  run(notebook, [*wrong, in_tree_mode], [False] * len(wrong), TUTORIAL.parent)


def test_on_colabs_versions(repository, tmp_path, monkeypatch):
  from helpers import HURRY
  from helpers import shell

  python = os.environ.get('COLAB_PYTHON') or shutil.which('python3.13')
  if not python:
    pytest.skip('set COLAB_PYTHON to a Python 3.13')
  shell(f'{python} -m venv env && env/bin/pip install -q -r {PINS}', tmp_path)
  before = set(shell('env/bin/pip freeze', tmp_path).split())
  kernel = tmp_path / 'kernels' / 'colab'
  kernel.mkdir(parents=True)
  (kernel / 'kernel.json').write_text(json.dumps({
      'display_name': 'colab', 'language': 'python',
      'argv': [str(tmp_path / 'env/bin/python'), '-m', 'ipykernel_launcher',
               '-f', '{connection_file}']}))
  monkeypatch.setenv('JUPYTER_PATH', str(tmp_path))
  content = tmp_path / 'content'
  content.mkdir()
  shell(f'git archive -o {content}/gradaccum.zip HEAD', repository)

  for path in NOTEBOOKS:
    run_whole(path, content, 'colab')

  after = set(shell('env/bin/pip freeze', tmp_path).split())
  assert before <= after, 'The set-up cell moved a pin.'
  assert len(after - before) == 3, after - before
  shell(f'env/bin/pip install -q -c {PINS} pytest', tmp_path)
  shell(f'XLA_FLAGS={HURRY} '
        f'{tmp_path}/env/bin/python -m pytest -qm "not slow" {CORE}',
        repository)


def read_shortened(path):
  notebook = nbformat.read(path, 4)
  for old, new in SHORTER.items() if path == TUTORIAL else ():
    [cell] = [cell for cell in code_cells(notebook) if old in cell.source]
    cell.source = cell.source.replace(old, new)
  return notebook


def run_whole(path, folder, kernel):
  """Runs a notebook, its right answers, and a test of its conclusions."""
  notebook = read_shortened(path)
  right = answers(notebook)
  run(notebook, right + [CONCLUSIONS] * (path == TUTORIAL), [True] * len(right),
      folder, kernel)


def run(notebook, more_cells, more_verdicts, folder, kernel='python3'):
  """The notebook must give the verdicts that it stores, and no warnings."""
  stored = list(verdicts(notebook))
  assert set(stored) == {True, False}

  notebook.cells += map(nbformat.v4.new_code_cell, more_cells)
  execute(notebook, folder, kernel)
  assert list(verdicts(notebook)) == stored + more_verdicts
  assert not [
      output.text for cell in code_cells(notebook)[1:]
      for output in cell.outputs if output.get('name') == 'stderr']


def answers(notebook):
  return re.findall(
      r'<details>.*?```python\n(.*?)```',
      ''.join(cell.source for cell in notebook.cells), re.S)


def verdicts(notebook):
  """Yields whether each `compare`, and each check that ends a cell, passed."""
  for cell in code_cells(notebook):
    printed = ''.join(output.get('text', '') for output in cell.outputs)
    for word in re.findall(r': off by \S+, (\w+)', printed):
      yield word == 'right'

    *_, last = re.findall(r'^\S.*', cell.source, re.M)
    if re.match(r'(bool\(|gradaccum\.)?check(_training)?\(', last):
      text = cell.outputs[-1].data['text/plain']
      yield text == 'True' or 'makes no difference' in text


if __name__ == '__main__':
  for path in NOTEBOOKS:
    if path.stem in sys.argv[1:] or not sys.argv[1:]:
      # In an empty folder beside the code, no earlier run shows in the outputs.
      with tempfile.TemporaryDirectory(dir=HERE.parents[1]) as folder:
        nbformat.write(execute(nbformat.read(path, 4), folder), path)
