"""`gradaccum.trace`, with what it knew of configs and of our models."""

from typing import Any

from ml_collections import ConfigDict
import optax

from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree
from gradaccum.measure import _weight
from gradaccum.measure import trace as _trace
from gradaccum.measure.trace import NoiseScale as NoiseScale
from gradaccum.measure.trace import Row as Row
from gradaccum.measure.trace import whole_trees as whole_trees
from gradaccum.mnist import _plan

WATCHED = 'dense2.bias[3]'


def is_due(update: int, config: ConfigDict, updates_per_epoch: int) -> bool:
  return _plan.is_traced(update, config.trace_every, updates_per_epoch)


def watched(tree: Tree) -> Any:
  return tree['dense2']['bias'][3]


def observe(state: State, micro: Sums, total: Sums) -> dict[str, Tree]:
  dots = {
      layer: optax.tree.vdot(grads, total.grads[layer])
      for layer, grads in micro.grads.items()}
  seen = _trace.observe(state, micro, total, _ours(state))
  return seen | {'grad_accum': dots}


def rows(seen: Tree, state: State) -> list[Row]:
  return _trace.rows(seen, state, _ours(state))


def _ours(state: State) -> str | None:
  return WATCHED if 'dense2.bias' in _weight.named(state.params) else None
