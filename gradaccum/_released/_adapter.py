"""The released strategies, in the form that today's train.py has its own."""

from collections.abc import Callable
import functools
import types
from typing import Any

from flax import nnx
import jax
import optax

from gradaccum._released import accumulation
from gradaccum._released import observers
from gradaccum._released.accumulation import State
from gradaccum._released.accumulation import Sums
from gradaccum._released.accumulation import Tree
from gradaccum._released.spread import spread
from gradaccum.mnist import models
from gradaccum.run import _budget
from gradaccum.run import _snapshot


def as_train(train: Any) -> Any:
  """Gives a released train.py the `strategies` that it lacks."""
  return types.SimpleNamespace(
      create_model=getattr(train, 'create_model', None) or models.create,
      create_optimizer=train.create_optimizer,
      strategies=strategies(train.loss_fn, accumulation.STRATEGIES))


def strategies(
    loss_fn: accumulation.LossFn, released: dict[str, accumulation.Strategy]
) -> Callable:
  """Returns what stands for `train.strategies`."""

  def options(tx: optax.GradientTransformation, k: int) -> dict[str, tuple]:
    # A released optimizer is given dicts of arrays, not NNX's variables.
    on_dicts = optax.GradientTransformation(
        lambda weights: tx.init(_snapshot.arrays(weights)), tx.update)
    return {name: (_as_update(strategy, loss_fn, tx), on_dicts)
            for name, strategy in released.items()}

  return options


def to_state(model: nnx.Module, optimizer: nnx.Optimizer) -> State:
  """Returns a view of the arrays, which lasts until the next update."""
  graphdef, *variables = nnx.split(model, nnx.Param, ...)
  params, model_state = map(_snapshot.arrays, variables)
  opt_state = jax.tree.map(
      lambda x: x[...], optimizer.opt_state,
      is_leaf=lambda x: isinstance(x, nnx.Variable))
  return State(graphdef, params, model_state, opt_state,
               optimizer.step[...].astype('int32'))


def put_back(state: State, model: nnx.Module, optimizer: nnx.Optimizer) -> None:
  _snapshot.put_back(_snapshot.Snapshot(*state[1:]), model, optimizer)


def _as_update(
    strategy: accumulation.Strategy, loss_fn: accumulation.LossFn,
    tx: optax.GradientTransformation,
) -> Callable:
  @functools.cache
  def build(k: int, observe: Callable) -> accumulation.Update:
    def row(state: State, micro: Sums, total: Sums) -> Tree:
      seen = observe(accumulation.to_model(state), micro.grads, total.grads)
      return tuple(micro[1:]), seen | observers.counters(state)

    traced = observe is not _budget.unobserved
    return spread(strategy)(loss_fn, tx, k, row if traced else None)

  def update(
      model: nnx.Module, optimizer: nnx.Optimizer, superbatch: Tree, k: int,
      observe: Callable,
  ) -> Tree:
    state, totals, rows = build(k, observe)(
        to_state(model, optimizer), superbatch)
    put_back(state, model, optimizer)
    return rows if jax.tree.leaves(rows) else [(tuple(totals[1:]), None)]

  return update
