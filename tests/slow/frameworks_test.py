"""Runs docs/checking.md on PyTorch, Lightning and Transformers, without JAX.

Installing them is the one thing here that uses the package index.
"""

import re
import sys

import pytest

import helpers
from helpers import shell

pytestmark = pytest.mark.slow

PAGE = 'docs/checking.md'

# Loops in lower precision, on the model of the page's first block.
PRECISIONS = """
def loop(batch, k, divisor, dtype, autocast):
  model = copy.deepcopy(first).to(dtype)
  for x, y in zip(*(array.chunk(k) for array in batch)):
    with torch.autocast('cpu', enabled=autocast):
      (cross_entropy(model(x.to(dtype)), y) / divisor).backward()
  return (p.grad for p in model.parameters())

for how in (torch.float, False), (torch.float, True), (torch.bfloat16, False):
  assert gradaccum.check(lambda b, k: loop(b, k, k, *how), (x, y), 3)
  report = gradaccum.check(lambda b, k: loop(b, k, 1, *how), (x, y), 3)
  assert report.cause == 'weighting', report

first = torch.nn.Sequential(first, torch.nn.Dropout(0.5))
print(gradaccum.check(gradient, (x, y), 4).cause)  # random
first = torch.nn.Sequential(first[0], torch.nn.BatchNorm1d(3))
print(gradaccum.check(gradient, (x, y), 4).cause)  # coupled
"""


def block(library):
  """Returns the page's first block that imports the library."""
  return next(
    code
    for code in helpers.code_blocks(PAGE, 'python')
    if f'import {library}\n' in code
  )


def promised(code):
  return re.findall(r'print\(.*\)  # (.*)', code)


def causes(code, folder):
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

  code = block('torch') + block('lightning') + PRECISIONS
  assert causes(code, tmp_path) == promised(code)

  code = block('transformers')
  assert causes(code, tmp_path) == promised(code) == ['None']
  shell('env/bin/pip install -q --no-compile transformers==4.45.2', tmp_path)
  assert causes(code, tmp_path) == ['first_update']


def test_nnx(capsys):
  exec(block('optax'), {})
  assert capsys.readouterr().out.split() == promised(block('optax')) != []
