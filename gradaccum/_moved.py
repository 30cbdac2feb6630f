"""Keeps released import paths and names working, by forwarding them."""

from collections.abc import Callable
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

# Where each released module is now.
HOMES = {
    'accumulation': '_released.accumulation',
    'budget': '_released.budget',
    'checkpoints': 'run.checkpoints',
    'cli': 'run.cli',
    'compare': '_released.compare',
    'cpu_conv': 'mnist.cpu_conv',
    'data': 'mnist.data',
    'download': 'mnist.download',
    'formats': 'mnist.formats',
    'interrupts': 'run.interrupts',
    'logs': 'run.logs',
    'measure.trace': '_released.observers',
    'memory': 'measure.memory',
    'models': 'mnist.models',
    'plots': '_released.plots',
    'progress': 'run.logs',
    'report': '_released.report',
    'run.budget': '_released.budget',
    'run.compare': '_released.compare',
    'run.progress': 'run.logs',
    'run.tables': '_released.tables',
    'run.workdir': '_released.workdir',
    'tables': '_released.tables',
    'trace': '_released.trace',
    'validation': 'run.validation',
    'workdir': '_released.workdir',
}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
  """Answers an old path with the very module that the new path gives."""

  def find_spec(
      self, name: str, *_: object, **__: object
  ) -> importlib.machinery.ModuleSpec | None:
    package, _dot, module = name.partition('.')
    if package == 'gradaccum' and module in HOMES:
      return importlib.machinery.ModuleSpec(name, self)
    return None

  def exec_module(self, module: types.ModuleType) -> None:
    home = HOMES[module.__name__.partition('.')[2]]
    sys.modules[module.__name__] = importlib.import_module(f'gradaccum.{home}')


def install() -> None:
  sys.meta_path.append(_Importer())


def forward(module: str, **homes: str) -> Callable[[str], Any]:
  """Returns a `__getattr__` for a module that has lost some of its names.

  Args:
    module: its `__name__`.
    **homes: for each name, the module of `_released` that has it now.
  """

  def find(name: str) -> Any:
    if name == '__all__':  # For `from module import *`.
      return [*(x for x in vars(sys.modules[module]) if x[0] != '_'), *homes]
    if name in homes:
      home = importlib.import_module(f'gradaccum._released.{homes[name]}')
      return getattr(home, name)
    if f'{module}.{name}'.partition('.')[2] in HOMES:
      return importlib.import_module(f'{module}.{name}')
    raise AttributeError(f'module {module!r} has no attribute {name!r}')

  return find
