"""Keeps released import paths, such as `gradaccum.data`, working."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types

# Where each released module is now. Those in `_released` add, to today's
# module, names that the example itself no longer uses.
HOMES = {
    'budget': 'run.budget',
    'checkpoints': 'run.checkpoints',
    'cli': 'run.cli',
    'compare': 'run.compare',
    'cpu_conv': 'mnist.cpu_conv',
    'data': 'mnist.data',
    'download': 'mnist.download',
    'formats': 'mnist.formats',
    'interrupts': 'run.interrupts',
    'logs': 'run.logs',
    'memory': 'measure.memory',
    'models': 'mnist.models',
    'plots': '_released.plots',
    'progress': 'run.progress',
    'report': '_released.report',
    'tables': '_released.tables',
    'trace': '_released.trace',
    'validation': 'run.validation',
    'workdir': 'run.workdir',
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
