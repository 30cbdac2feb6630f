"""Gradient accumulation in Flax: `value_and_grad`, `plan`, `watch`, checks."""

import importlib
from typing import Any, TYPE_CHECKING

from gradaccum import _moved
from gradaccum import _old_jax

if TYPE_CHECKING:
  from gradaccum._conv import quick_conv
  from gradaccum.gradient import value_and_grad
  from gradaccum.measure._check import check
  from gradaccum.measure._check import check_training
  from gradaccum.measure._plan import plan
  from gradaccum.measure._watch import watch

__all__ = [
    'check', 'check_training', 'plan', 'quick_conv', 'value_and_grad', 'watch']
_HOMES = {
    'value_and_grad': 'gradient', 'quick_conv': '_conv',
    'watch': 'measure._watch', 'plan': 'measure._plan',
    'check': 'measure._check', 'check_training': 'measure._check'}

_moved.install()
_old_jax.guard()


def __getattr__(name: str) -> Any:
  """Imports on first use, as JAX and Flax take seconds to load."""
  if name in _HOMES:
    return getattr(importlib.import_module(f'{__name__}.{_HOMES[name]}'), name)
  if name in _moved.HOMES:
    return importlib.import_module(f'{__name__}.{name}')
  raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
