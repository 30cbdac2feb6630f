"""The docs' snippets run, and print what their comments say.

A line such as `print(1 + 1)  # 2` makes a *promise*, which the tests check.
"""

import ast
import importlib.util
import io
import re
import tokenize

import pytest

import helpers

PAGES = ['README.md'] + sorted(
  f'docs/{path.name}' for path in helpers.ROOT.glob('docs/*.md')
)
# The pages whose promises are checked: the last in slow/frameworks_test.py.
CHECKED_PAGES = [
  'docs/optax.md',
  'docs/recipes.md',
  'docs/toolkit.md',
  'docs/checking.md',
]


def python_of(page):
  return '\n'.join(helpers.code_blocks(page, 'python'))


def promises(code):
  """Finds them as `helpers.run_snippets` does, a line at a time."""
  return re.findall(r'print\(.*\)  # (.*)', code)


def print_calls(code):
  return [
    node
    for node in ast.walk(ast.parse(code))
    if isinstance(node, ast.Call) and ast.unparse(node.func) == 'print'
  ]


def missed_promises(code):
  """Returns each `print` with a comment that `promises` would not find."""
  lines = code.splitlines()
  tokens = tokenize.generate_tokens(io.StringIO(code).readline)
  commented_lines = {
    token.start[0] for token in tokens if token.type == tokenize.COMMENT
  }

  missed = []
  for call in print_calls(code):
    own_lines = range(call.lineno, call.end_lineno + 1)
    has_comment = not commented_lines.isdisjoint(own_lines)
    if has_comment and not promises(lines[call.lineno - 1]):
      missed.append(ast.unparse(call))
  return missed


@pytest.mark.parametrize('page', PAGES)
def test_each_promise_is_on_one_line_where_the_tests_find_it(page):
  assert missed_promises(python_of(page)) == []


@pytest.mark.parametrize(
  'code', ['print(\n  1\n)  # 1', 'print(  # 1\n  1\n)', 'print(1) # 1']
)
def test_control_a_promise_in_another_form_is_caught(code):
  assert missed_promises(code) == ['print(1)']


@pytest.mark.parametrize('page', sorted(set(PAGES) - set(CHECKED_PAGES)))
def test_a_page_that_no_test_checks_makes_no_promise(page):
  assert promises(python_of(page)) == []


@pytest.mark.parametrize('page', ['docs/optax.md', 'docs/recipes.md'])
def test_every_print_says_what_it_prints(page):
  code = python_of(page)
  assert len(promises(code)) == len(print_calls(code))


def test_the_page_on_optax_prints_what_it_promises(capsys):
  code = python_of('docs/optax.md')
  exec(code, {})
  assert capsys.readouterr().out.splitlines() == promises(code)


def test_the_reference_trains_a_model(capsys):
  scope = helpers.run_snippets('docs/toolkit.md', capsys)
  args = scope['model'], scope['optimizer'], scope['batch']
  first_loss = scope['step'](*args)
  second_loss = scope['step'](*args)
  assert second_loss < first_loss


def recipes():
  """Returns the code that all recipes share, and the code of each section."""
  sections = helpers.page('docs/recipes.md').split('\n## ')
  codes = [
    '\n'.join(re.findall('```python\n(.*?)```', section, re.S))
    for section in sections
  ]
  shared, *others = filter(None, codes)
  return shared, others


def test_every_recipe_compares_its_result():
  _, sections = recipes()
  assert sections
  assert [code for code in sections if 'same(' not in code] == []


@pytest.mark.parametrize(
  'graph_updates', ['true', pytest.param('false', marks=pytest.mark.slow)]
)
def test_each_recipe_on_its_own_prints_what_it_promises(graph_updates):
  """Some of them need several devices, hence the subprocess."""
  shared, sections = recipes()
  if not importlib.util.find_spec('equinox'):  # Flax's own tests lack it.
    sections = [code for code in sections if 'equinox' not in code]

  # Each section gets a new scope, so it can't lean on the one before.
  program = '\n'.join(f'exec({shared + code!r}, {{}})' for code in sections)
  result = helpers.python(
    '-W',
    'error',
    '-c',
    program,
    JAX_NUM_CPU_DEVICES='4',
    NNX_GRAPH_UPDATES=graph_updates,
  )
  assert result.stdout.splitlines() == promises('\n'.join(sections))


def test_every_step_in_the_recipes_donates():
  steps = re.findall(r'.*\.(?:jit|pmap)\b.*', python_of('docs/recipes.md'))
  assert steps
  assert [step for step in steps if 'donate_argnums' not in step] == []


def anchors(path):
  """Returns the names by which a link can point to a page's headings."""
  titles = re.findall(r'^#+ (.*)', path.read_text(), re.M)
  return [
    re.sub(r'[^\w -]', '', title.lower()).replace(' ', '-') for title in titles
  ]


@pytest.mark.parametrize('page', PAGES)
def test_links_lead_somewhere(page):
  path = helpers.ROOT / page
  links = re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', helpers.page(page))
  for file, anchor in links:
    target = path.parent / file if file else path
    assert target.exists(), file
    if anchor:
      assert anchor in anchors(target), file


@pytest.mark.parametrize('page', PAGES)
def test_prose_is_wrapped_at_one_width(page):
  prose = re.sub('```.*?```', '', helpers.page(page), flags=re.S)
  for line in prose.splitlines():
    cannot_be_broken = line.startswith('|') or re.match(r'[ (!*]*\[', line)
    assert len(line) <= 80 or cannot_be_broken, line
