"""Runs our PyTorch, Lightning and Transformers code, without JAX.

That is the code of docs/checking.md, and two loops in the pitfalls notebook.
Installing the frameworks is the one thing here that uses the package index.
"""

import json
import re
import sys

import pytest

import helpers
from helpers import shell

pytestmark = pytest.mark.slow

PAGE = 'docs/checking.md'

# These two follow the page's PyTorch code, and use its model and examples.
PRECISIONS_AND_LAYERS = """
def loop(divided, dtype, autocast, superbatch, k):
  model = copy.deepcopy(first_model).to(dtype)
  for inputs, labels in zip(*(array.chunk(k) for array in superbatch)):
    with torch.autocast('cpu', enabled=autocast):
      loss = cross_entropy(model(inputs.to(dtype)), labels)
    (loss / k if divided else loss).backward()
  return (weight.grad for weight in model.parameters())

superbatch = inputs, labels.clamp(min=0)
for how in (torch.float, False), (torch.float, True), (torch.bfloat16, False):
  report = gradaccum.check(lambda *a: loop(True, *how, *a), superbatch, 3)
  assert report, report
  report = gradaccum.check(lambda *a: loop(False, *how, *a), superbatch, 3)
  assert report.cause == 'weighting', report

linear = first_model
labelled = list(zip(*superbatch))
first_model = torch.nn.Sequential(linear, torch.nn.Dropout(0.5))
print(gradaccum.check(gradient, labelled, 4).cause)  # random
first_model = torch.nn.Sequential(linear, torch.nn.BatchNorm1d(3))
print(gradaccum.check(gradient, labelled, 4).cause)  # coupled
"""
NOTEBOOKS_LOOPS = """
def cause(loop, data):
  def train(data, micro_batch_size, k):
    model = copy.deepcopy(first_model)
    exec(loop, dict(
      F=torch.nn.functional,
      model=model,
      optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
      loader=DataLoader(data, micro_batch_size),
      k=k,
    ))
    return model.state_dict()

  return gradaccum.check_training(train, data, 2, 4).cause

labelled = list(zip(inputs, labels.clamp(min=0)))
print(cause(usual_loop, examples))  # first_update
print(cause(usual_loop, labelled))  # remainder
print(cause(right_loop, examples))  # None
print(cause(right_loop, examples[:19]))  # None
"""


def section(title):
  """Returns the Python code under one of the page's headings."""
  page = helpers.page(PAGE)
  [text] = [part for part in page.split('\n## ') if part.startswith(title)]
  return '\n'.join(python_blocks(text))


def python_blocks(markdown):
  return re.findall(r'```python\n(.*?)```', markdown, re.S)


def notebooks_loops():
  """Returns code that defines `usual_loop` and `right_loop`, as strings."""
  notebook = json.loads(helpers.page('notebooks/pitfalls.ipynb'))
  text = ''.join(line for cell in notebook['cells'] for line in cell['source'])
  usual, right = python_blocks(text)
  return f'usual_loop = {usual!r}\nright_loop = {right!r}\n'


def promised(code):
  outputs = re.findall(r'print\(.*\)  # (.*)', code)
  assert len(outputs) == code.count('print('), 'A print promises nothing.'
  assert outputs
  return outputs


def printed(code, folder):
  (folder / 'page.py').write_text(code)
  out = shell('HF_HUB_OFFLINE=1 env/bin/python page.py', folder)
  return re.findall(r'^(\w+)$', out, re.M)  # The Trainer prints its logs too.


# One test, so that the environment is built once however many workers run.
def test_pytorch_lightning_and_transformers_without_jax(repository, tmp_path):
  shell(
    f'{sys.executable} -m venv env && '
    f'env/bin/pip install -q --no-deps {repository} && '
    'env/bin/pip install -q --no-compile numpy transformers accelerate '
    f'lightning -r {repository}/benchmarks/requirements.txt',
    tmp_path,
  )
  assert not re.search('^jax', shell('env/bin/pip freeze', tmp_path), re.M)

  code = '\n'.join(
    [
      section('PyTorch'),
      section('Lightning'),
      notebooks_loops(),
      NOTEBOOKS_LOOPS,
      PRECISIONS_AND_LAYERS,
    ]
  )
  assert printed(code, tmp_path) == promised(code)

  code = section('Transformers')
  assert printed(code, tmp_path) == promised(code)
  shell('env/bin/pip install -q --no-compile transformers==4.45.2', tmp_path)
  code += 'print(report.cause)'
  assert printed(code, tmp_path) == ['False', 'first_update']


def test_nnx(capsys):
  code = section('Flax NNX')
  exec(code, {})
  assert capsys.readouterr().out.split() == promised(code)
