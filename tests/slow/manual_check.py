"""Runs the commands that the README and the docs show, on a fresh clone."""

import json
import re

import helpers
from helpers import shell

# These run in install_check.py, or are this suite, or are timings.
ELSEWHERE = re.compile(
    r'make (test|benchmark|notebooks)|benchmarks\.(speed|scaling)|FLAX')


def test_commands(repository):
  pages = ['README.md', *sorted(repository.glob('docs/*.md'))]
  commands = [
      line for page in pages for block in helpers.code_blocks(page, 'sh')
      for line in block.replace('\\\n', '').splitlines()
      if not ELSEWHERE.search(line)]
  assert commands[0].startswith('make run')
  shell(commands[0], repository)
  workdir = repository / 'runs' / 'quick'
  assert helpers.lines(workdir / 'metrics.jsonl')[-1]['test_accuracy'] >= 0.95

  for command in commands[1:]:
    if 'main.py' in command and 'compare' not in command:
      command = command.partition('  #')[0]
      command += ' --config.dataset=sample --config.max_updates=2'
    if command.startswith('tensorboard'):
      command = command.replace('tensorboard', 'tensorboard --inspect', 1)
    shell(f'. .venv/bin/activate\n{command}', repository)
  rows = json.loads((workdir / 'compare.json').read_text())
  assert max(row['max_param_diff'] for row in rows) < 1e-5

  for block in helpers.code_blocks('docs/reference.md', 'python'):
    (repository / 'snippet.py').write_text(block)
    shell('.venv/bin/python snippet.py', repository)
