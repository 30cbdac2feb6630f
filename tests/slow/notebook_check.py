"""Runs the notebooks in a real kernel. As a script, stores their outputs."""

import json
import pathlib
import re
import shutil
import sys

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(pathlib.Path(__file__).parents[2].glob('notebooks/*.ipynb'))
each = pytest.mark.parametrize('path', NOTEBOOKS, ids=lambda path: path.stem)


def execute(notebook, folder, kernel='python3'):
  nbclient.execute(
      notebook, cwd=str(folder), kernel_name=kernel, timeout=900,
      record_timing=False, coalesce_streams=True)
  return notebook


@each
def test_runs_from_top_to_bottom(path, repository):
  notebook = execute(nbformat.read(path, 4), repository / 'notebooks')
  outputs = [out for cell in notebook.cells for out in cell.get('outputs', [])]
  assert any('image/png' in out.get('data', {}) for out in outputs)
  assert not [out.text for out in outputs if out.get('name') == 'stderr']


@each
def test_is_stored_small_with_outputs_and_no_local_paths(path):
  cells = [c for c in nbformat.read(path, 4).cells if c.cell_type == 'code']
  assert [c.execution_count for c in cells] == list(range(1, len(cells) + 1))
  assert sum(bool(cell.outputs) for cell in cells) > len(cells) / 2
  assert path.stat().st_size < 10**6
  assert not re.search(r'[ "\'(]/(home|root|tmp|work|Users)/', path.read_text())


def test_first_cell_sets_up_an_empty_folder(repository, tmp_path, monkeypatch):
  from helpers import shell

  [source] = {
      next(c.source for c in nbformat.read(path, 4).cells
           if c.cell_type == 'code') for path in NOTEBOOKS}
  # Like Colab: a kernel, a JAX that will do, and something too old.
  shell(f'{sys.executable} -m venv env && '
        'env/bin/pip install -q ipykernel jax==0.10.0 tqdm==4.60.0', tmp_path)
  kernel = tmp_path / 'kernels' / 'fresh'
  kernel.mkdir(parents=True)
  (kernel / 'kernel.json').write_text(json.dumps({
      'display_name': 'fresh', 'language': 'python',
      'argv': [str(tmp_path / 'env/bin/python'), '-m', 'ipykernel_launcher',
               '-f', '{connection_file}']}))
  monkeypatch.setenv('JUPYTER_PATH', str(tmp_path))

  def run(name, first_cell):
    folder = tmp_path / name
    folder.mkdir(exist_ok=True)
    probe = 'import jax, tqdm, train; print(jax.__version__, tqdm.__version__)'
    cells = [nbformat.v4.new_code_cell(code) for code in (first_cell, probe)]
    notebook = execute(nbformat.v4.new_notebook(cells=cells), folder, 'fresh')
    return [''.join(o.text for o in cell.outputs) for cell in notebook.cells]

  with pytest.raises(nbclient.exceptions.CellExecutionError, match='GIT_URL'):
    run('nothing', source)
  log, versions = run('git', source.replace(
      "GIT_URL = ''", f"GIT_URL = 'file://{repository}'"))
  assert 'Installing' in log
  assert versions.split()[0] == '0.10.0' and versions.split()[1] != '4.60.0'

  (tmp_path / 'zip').mkdir()
  shutil.make_archive(
      tmp_path / 'zip' / 'upload', 'zip', repository.parent, repository.name)
  assert 'Installing' not in run('zip', source)[0]


if __name__ == '__main__':
  for path in NOTEBOOKS:
    nbformat.write(execute(nbformat.read(path, 4), path.parent), path)
