"""Runs the notebooks as Colab would. As a script, stores their outputs."""

import json
import os
import pathlib
import re
import shutil
import sys

import nbclient
import nbformat
import pytest

HERE = pathlib.Path(__file__).parent
NOTEBOOKS = sorted(HERE.parents[1].glob('notebooks/*.ipynb'))
PINS = HERE / 'colab-pins.txt'
CORE = ('tests/gradient_test.py tests/accumulation_test.py tests/cases_test.py '
        'tests/sharding_test.py tests/exactness_test.py tests/docs_test.py '
        'tests/old_jax_test.py tests/measure')
each = pytest.mark.parametrize('path', NOTEBOOKS, ids=lambda path: path.stem)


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
  def run(name, before, source):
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
  assert 'git archive -o gradaccum.zip' in run('zip', uploader, set_up_cell())
  assert not run('git', '', set_up_cell().replace(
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


def test_on_colabs_versions(repository, tmp_path, monkeypatch):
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
    notebook = nbformat.read(path, 4)
    stored = list(verdicts(notebook))
    answers = re.findall(
        r'<details>.*?```python\n(.*?)```',
        ''.join(cell.source for cell in notebook.cells), re.S)
    notebook.cells += map(nbformat.v4.new_code_cell, answers)
    execute(notebook, content, 'colab')
    assert list(verdicts(notebook)) == stored + [True] * len(answers)
    assert set(stored) == {True, False}
    assert not [
        output.text for cell in code_cells(notebook)[1:]
        for output in cell.outputs if output.get('name') == 'stderr']

  after = set(shell('env/bin/pip freeze', tmp_path).split())
  assert before <= after, 'The set-up cell moved a pin.'
  assert len(after - before) == 4, after - before
  shell(f'env/bin/pip install -q -c {PINS} pytest', tmp_path)
  shell('XLA_FLAGS=--xla_backend_optimization_level=0 '
        f'{tmp_path}/env/bin/python -m pytest -q {CORE}', repository)


def verdicts(notebook):
  """Yields, for each cell that ends by calling `check`, whether it passed."""
  for cell in code_cells(notebook):
    if re.match(r'(bool\(|gradaccum\.)?check\(', cell.source.splitlines()[-1]):
      text = cell.outputs[-1].data['text/plain']
      yield text == 'True' or 'makes no difference' in text


if __name__ == '__main__':
  for path in NOTEBOOKS:
    if path.stem in sys.argv[1:] or not sys.argv[1:]:
      nbformat.write(execute(nbformat.read(path, 4), path.parent), path)
