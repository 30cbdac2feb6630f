"""Describes a module's public names and their arguments, as plain data."""

import ast
import dataclasses
import inspect


def defined_names(module):
  """Returns the public names that the module's own source assigns or offers."""
  names = list(vars(module).get('__all__', ()))
  for node in ast.parse(inspect.getsource(module)).body:
    if isinstance(node, ast.ImportFrom):  # `x as x` offers the name again.
      names += [x.name for x in node.names if x.asname == x.name]
    targets = getattr(node, 'targets', [getattr(node, 'target', None)])
    targets = [x for one in targets for x in getattr(one, 'elts', [one])]
    names += [getattr(node, 'name', '_')]
    names += [target.id for target in targets if isinstance(target, ast.Name)]
  return [name for name in names if not name.startswith('_')]


def arguments(function):
  """Returns each argument's name, kind and default, where that is simple."""

  def default(value):
    if value is inspect.Parameter.empty:
      return 'required'
    simple = isinstance(value, (int, float, str, type(None)))
    return repr(value) if simple else 'optional'

  return [
      [p.name, p.kind.name, default(p.default)]
      for p in inspect.signature(function).parameters.values()]


def describe(name, value):
  """Yields the dotted name and arguments of a value, and of its members."""
  is_class = inspect.isclass(value)
  if is_class and '__init__' in vars(value):
    yield f'{name}.__init__', arguments(value.__init__)
  elif is_class and hasattr(value, '_fields'):
    yield name, arguments(value)
  else:
    yield name, arguments(value) if inspect.isfunction(value) else None
  if is_class and not dataclasses.is_dataclass(value):
    members = vars(value)
  elif is_class:
    fields = {field.name for field in dataclasses.fields(value)}
    members = {n: x for n, x in vars(value).items() if n not in fields}
  else:
    members = {}
  for member, x in members.items():
    if member == '__call__' or not member.startswith('_'):
      yield f'{name}.{member}', arguments(x) if inspect.isfunction(x) else None
