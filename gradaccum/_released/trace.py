"""`gradaccum.trace`, with what it knew of configs and of our models."""

from typing import Any

from ml_collections import ConfigDict
import optax

from gradaccum._released import observers
from gradaccum._released.accumulation import State
from gradaccum._released.accumulation import Sums
from gradaccum._released.accumulation import Tree
from gradaccum._released.observers import NoiseScale as NoiseScale
from gradaccum._released.observers import Row as Row
from gradaccum._released.observers import whole_trees as whole_trees
from gradaccum.measure import _trace
from gradaccum.mnist.data import Plan

WATCHED = 'dense2.bias[3]'


def is_due(update: int, config: ConfigDict, updates_per_epoch: int) -> bool:
  plan = ConfigDict({'batch_size': 1, 'trace_every': config.trace_every})
  return Plan(plan, updates_per_epoch).is_traced(update)


def watched(tree: Tree) -> Any:
  return tree['dense2']['bias'][3]


def observe(state: State, micro: Sums, total: Sums) -> dict[str, Tree]:
  dots = {
      layer: optax.tree.vdot(grads, total.grads[layer])
      for layer, grads in micro.grads.items()}
  seen = observers.observe(state, micro, total, _ours(state))
  return seen | {'grad_accum': dots}


def rows(seen: Tree, state: State) -> list[Row]:
  return observers.rows(seen, state, _ours(state))


def _ours(state: State) -> str | None:
  return WATCHED if 'dense2.bias' in _trace.named(state.params) else None
