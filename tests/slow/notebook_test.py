"""Runs the notebooks as Colab would. As a script, stores their outputs."""

import base64
import copy
import hashlib
import http.server
import itertools
import json
import os
import pathlib
import re
import shutil
import sys
import tempfile
import threading
import types

import pitfalls_claims
import pytest
import tutorial_claims
import your_model_claims

nbclient = pytest.importorskip('nbclient')
nbformat = pytest.importorskip('nbformat')
pytestmark = pytest.mark.slow

HERE = pathlib.Path(__file__).parent
NOTEBOOKS = sorted(HERE.parents[1].glob('notebooks/*.ipynb'))
PINS = HERE / 'colab-pins.txt'
CORE = ' '.join(
  f'tests/{name}_test.py'
  for name in (
    'readme',
    'steps',
    'toolkit/gradient',
    'toolkit/like_flax',
    'toolkit/multisteps',
    'toolkit/old_jax',
    'toolkit/footprint',
  )
)
TUTORIAL, PITFALLS, YOUR_MODEL = NOTEBOOKS
each = pytest.mark.parametrize('path', NOTEBOOKS, ids=lambda path: path.stem)

CLAIMS = {
  TUTORIAL: tutorial_claims,
  PITFALLS: pitfalls_claims,
  YOUR_MODEL: your_model_claims,
}


def execute(notebook, folder, kernel='python3'):
  nbclient.execute(
    notebook,
    cwd=str(folder),
    kernel_name=kernel,
    timeout=900,
    record_timing=False,
    coalesce_streams=True,
  )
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


def is_set_up(cell):
  return cell.source.startswith('# @title Set up')


def set_up_cell():
  sources = []
  for path in NOTEBOOKS:
    [cell] = filter(is_set_up, nbformat.read(path, 4).cells)
    sources.append(cell.source)
  [source] = set(sources)
  return source


def uploading(command):
  """A cell that stands in for Colab, whose upload runs `command`."""
  return (
    'import os, sys, types\n'
    'def upload():\n'
    f'  os.system({command!r})\n'
    '  return {"any.zip": b""}\n'
    'sys.modules["google.colab"] = types.SimpleNamespace(\n'
    '    files=types.SimpleNamespace(upload=upload))'
  )


def set_up(folder, *cells):
  """Returns what the cells printed or raised, and where the code was found."""
  probe = 'import configs; print(*configs.__path__)'
  notebook = nbformat.v4.new_notebook(
    cells=list(map(nbformat.v4.new_code_cell, (*cells, probe)))
  )
  nbclient.execute(notebook, cwd=str(folder), allow_errors=True)
  return [
    ''.join(x.get('text') or x.evalue for x in cell.outputs)
    for cell in notebook.cells
  ]


@pytest.mark.parametrize('top', ['', '--prefix=gradaccum-main/'])
def test_set_up_takes_a_zip_after_a_wrong_one(repository, tmp_path, top):
  archive = f'git -C {repository} archive -o $PWD/any.zip {top} HEAD'
  _, wrong, _, right, found = set_up(
    tmp_path,
    uploading(f'{archive} docs'),
    set_up_cell(),
    uploading(archive),
    set_up_cell(),
  )
  assert 'Found no copy' in wrong
  assert 'Found no copy' not in right
  assert 'git archive -o gradaccum.zip' in right
  assert found.startswith(f'{tmp_path}/gradaccum-code')


def test_outside_colab_the_set_up_cell_explains_or_clones(repository, tmp_path):
  cloning = set_up_cell().replace(
    "GIT_URL = ''", f"GIT_URL = 'file://{repository}'"
  )
  alone, cloned, found = set_up(tmp_path, set_up_cell(), cloning)
  assert 'beside this notebook' in alone
  assert not cloned
  assert found.startswith(f'{tmp_path}/gradaccum-code')


@pytest.mark.parametrize('absent', ['jax', 'flax'])
def test_the_set_up_cell_keeps_jax_or_takes_the_version_required(
  monkeypatch, absent
):
  commands, present = [], [types.SimpleNamespace(version='1.2')]
  monkeypatch.chdir(HERE.parents[1])
  monkeypatch.setattr('sys.path', [*sys.path])
  monkeypatch.setattr(
    'importlib.metadata.distributions', lambda name: present * (name != absent)
  )
  monkeypatch.setattr('subprocess.run', lambda x, check: commands.append(x))
  exec(set_up_cell(), {})
  [command] = commands
  wanted, *kept = command[command.index('-q') + 1 :]
  assert wanted.startswith(f'{absent}>=')
  assert wanted in pathlib.Path('requirements.txt').read_text().split()
  assert ('jax==1.2' in kept) == (absent == 'flax')


def test_the_tutorial_arrives_at_the_readmes_answer():
  from helpers import code_blocks

  sources = '\n'.join(x.source for x in code_cells(nbformat.read(TUTORIAL, 4)))
  loss, _, step, _ = code_blocks('README.md', 'python')
  assert loss[loss.index('def loss_fn') :] in sources
  assert step in sources
  assert not re.search(r'(import|from) gradaccum|docs/', sources)


def pictures(notebook):
  """Returns the files that cells ask to be stored as, with their contents."""
  found = {}
  for cell in code_cells(notebook):
    if name := cell.metadata.get('store_picture_as'):
      encoded = cell.outputs[-1].data['image/png']
      found[HERE.parents[1] / name] = base64.b64decode(encoded)
  return found


def test_the_readmes_pictures_are_the_tutorials():
  stored = pictures(nbformat.read(TUTORIAL, 4))
  assert len(stored) == 2
  for file, body in stored.items():
    assert file.read_bytes() == body


# The first tutorial's shortest loops need `nnx.grad` to return a `State`.
@pytest.mark.parametrize(
  'path, graph_updates', [(TUTORIAL, True), (YOUR_MODEL, False)]
)
def test_wrong_answers_fail(path, graph_updates, monkeypatch):
  from helpers import HURRY

  monkeypatch.setenv('NNX_GRAPH_UPDATES', str(graph_updates).lower())
  monkeypatch.setenv('XLA_FLAGS', HURRY)
  notebook = read_shortened(path)
  notebook.cells = [
    cell
    for cell in notebook.cells
    if not re.search(CLAIMS[path].SLOW, cell.source)
  ]

  wrong = []
  for answer, (part, tries) in zip(
    answers(notebook), CLAIMS[path].WRONG_ANSWERS, strict=True
  ):
    assert answer.count(part) == 1
    wrong += [answer.replace(part, x) for x in tries]
  mode = f'import flax; assert flax.config.nnx_graph_updates is {graph_updates}'
  run(notebook, [*wrong, mode], [False] * len(wrong), path.parent)


def test_on_colabs_versions(repository, tmp_path, monkeypatch):
  import helpers
  from helpers import HURRY
  from helpers import shell

  python = os.environ.get('COLAB_PYTHON') or shutil.which('python3.13')
  if not python:
    pytest.skip('set COLAB_PYTHON to a Python 3.13')
  shell(
    f'{python} -m venv env && env/bin/pip install -q --no-compile -r {PINS}',
    tmp_path,
  )
  before = set(shell('env/bin/pip freeze', tmp_path).split())
  kernel = tmp_path / 'kernels' / 'colab'
  kernel.mkdir(parents=True)
  (kernel / 'kernel.json').write_text(
    json.dumps(
      {
        'display_name': 'colab',
        'language': 'python',
        'argv': [
          str(tmp_path / 'env/bin/python'),
          '-m',
          'ipykernel_launcher',
          '-f',
          '{connection_file}',
        ],
      }
    )
  )
  monkeypatch.setenv('JUPYTER_PATH', str(tmp_path))
  content = tmp_path / 'content'
  content.mkdir()
  shell(f'git archive -o {content}/gradaccum.zip HEAD', repository)

  (tmp_path / 'empty').mkdir()
  run_first_part(tmp_path / 'empty', 'colab', monkeypatch)
  assert set(shell('env/bin/pip freeze', tmp_path).split()) == before

  # The first notebook needs only the example, so it runs in the copy for Flax.
  example = helpers.copy_for_flax(repository, tmp_path / 'flax')
  run_whole(TUTORIAL, example / 'notebooks', 'colab')
  for path in PITFALLS, YOUR_MODEL:
    run_whole(path, content, 'colab')

  after = set(shell('env/bin/pip freeze', tmp_path).split())
  assert before <= after, 'The set-up cell moved a pin.'
  assert {x.split('==')[0].lower() for x in after - before} <= {
    'clu',
    'ml_collections',
    'platformdirs',
    'pooch',
    'tensorboardx',
  }
  shell(f'env/bin/pip install -q -c {PINS} pytest', tmp_path)
  shell(
    f'XLA_FLAGS={HURRY} '
    f'{tmp_path}/env/bin/python -m pytest -qm "not slow" {CORE}',
    repository,
  )


def run_first_part(folder, kernel, monkeypatch):
  """Runs the tutorial up to the trainer, with its download from loopback."""
  body = (HERE.parents[1] / 'support' / 'sample.npz').read_bytes()
  requests = []

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
      requests.append(self.path)
      self.send_response(200)
      self.end_headers()
      self.wfile.write(body)

    def log_message(self, *_):
      pass

  notebook = nbformat.read(TUTORIAL, 4)
  notebook.cells = list(
    itertools.takewhile(lambda cell: not is_set_up(cell), notebook.cells)
  )
  [download] = [cell for cell in notebook.cells if 'MNIST_URL' in cell.source]
  monkeypatch.setenv('no_proxy', '127.0.0.1')
  with http.server.HTTPServer(('127.0.0.1', 0), Handler) as server:
    threading.Thread(target=server.serve_forever).start()
    try:
      url = f'http://127.0.0.1:{server.server_port}'
      download.source = re.sub("https://[^']*", url, download.source)
      with pytest.raises(nbclient.exceptions.CellExecutionError) as refusal:
        execute(copy.deepcopy(notebook), folder, kernel)
      assert refusal.value.evalue.startswith('The download is damaged')

      sha256 = hashlib.sha256(body).hexdigest()
      download.source = re.sub('[0-9a-f]{64}', sha256, download.source)
      run(notebook, [], [], folder, kernel)
    finally:
      server.shutdown()
  assert len(requests) == 2


def read_shortened(path):
  notebook = nbformat.read(path, 4)
  for old, new in CLAIMS[path].SHORTER.items():
    cells = [cell for cell in code_cells(notebook) if old in cell.source]
    assert cells, old
    for cell in cells:
      cell.source = cell.source.replace(old, new)
  return notebook


def run_whole(path, folder, kernel):
  """Runs a notebook, its right answers, and a test of its conclusions."""
  notebook = read_shortened(path)
  right = answers(notebook)
  run(
    notebook,
    [*right, CLAIMS[path].CONCLUSIONS],
    [True] * len(right),
    folder,
    kernel,
  )


def run(notebook, more_cells, more_verdicts, folder, kernel='python3'):
  """The notebook must give the verdicts that it stores, and no warnings."""
  stored = list(verdicts(notebook))
  assert set(stored) == {True, False}

  notebook.cells += map(nbformat.v4.new_code_cell, more_cells)
  execute(notebook, folder, kernel)
  assert list(verdicts(notebook)) == stored + more_verdicts
  assert not [
    output.text
    for cell in code_cells(notebook)
    if not is_set_up(cell)
    for output in cell.outputs
    if output.get('name') == 'stderr'
  ]


def answers(notebook):
  return re.findall(
    r'<details>.*?```python\n(.*?)```',
    ''.join(cell.source for cell in notebook.cells),
    re.S,
  )


def verdicts(notebook):
  """Yields whether each `compare`, and each check that ends a cell, passed."""
  for cell in code_cells(notebook):
    printed = ''.join(output.get('text', '') for output in cell.outputs)
    for word in re.findall(r': off by \S+, (\w+)', printed):
      yield word == 'right'

    *_, last = re.findall(r'^\S.*', cell.source, re.M)
    if re.match(r'(bool\(|gradaccum\.)?check(_training)?\(', last):
      text = cell.outputs[-1].data['text/plain']
      yield text == 'True' or text.startswith('Pass: ')


if __name__ == '__main__':
  for path in NOTEBOOKS:
    if path.stem in sys.argv[1:] or not sys.argv[1:]:
      # In an empty folder beside the code, no earlier run shows in the outputs.
      with tempfile.TemporaryDirectory(dir=HERE.parents[1]) as folder:
        notebook = execute(nbformat.read(path, 4), folder)
      nbformat.write(notebook, path)
      for file, body in pictures(notebook).items():
        file.write_bytes(body)
