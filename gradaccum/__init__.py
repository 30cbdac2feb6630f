"""Gradient accumulation in Flax, and tools to size, watch and check it."""

import importlib
from typing import Any, TYPE_CHECKING

from gradaccum import old_jax

if TYPE_CHECKING:
  from gradaccum.checks.training import check_training as check_training
  from gradaccum.checks.update import check as check
  from gradaccum.conv import quick_conv as quick_conv
  from gradaccum.gradient import value_and_grad as value_and_grad
  from gradaccum.measure.footprint import footprint as footprint
  from gradaccum.measure.plan import plan as plan
  from gradaccum.measure.watch import watch as watch
  from gradaccum.multisteps import MultiSteps as MultiSteps

# The module that defines each public name.
_MODULES = {
  'MultiSteps': 'multisteps',
  'value_and_grad': 'gradient',
  'check': 'checks.update',
  'check_training': 'checks.training',
  'footprint': 'measure.footprint',
  'plan': 'measure.plan',
  'watch': 'measure.watch',
  'quick_conv': 'conv',
}
__all__ = list(_MODULES)

old_jax.guard()


def __getattr__(name: str) -> Any:
  """Imports on first use, so that the checks work where JAX is absent."""
  if name not in _MODULES:
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
  module = importlib.import_module(f'{__name__}.{_MODULES[name]}')
  return getattr(module, name)
