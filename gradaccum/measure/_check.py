"""`gradaccum.check`: whether k changes the result of someone's loop, and why.

The whole batch's gradient should be a weighted sum of its micro-batches' own.
So should the loop's. A least-squares fit finds both sets of weights.
"""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import math
import textwrap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradaccum import gradient as method

# Differences, as fractions of the whole batch's gradient, that rounding can
# explain: in float32, with a GPU's reduced precision, and in bfloat16.
FLOAT32, _REDUCED, _BFLOAT16 = 1e-4, 5e-3, 5e-2
_MOST_NUMBERS = 2**23  # In the fit. Of a larger model it takes a sample.

# Gives the gradient for micro-batches, each named by its examples' positions.
Run = Callable[[Sequence[np.ndarray]], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
  """True if k makes no difference. It prints as its explanation."""

  cause: str | None  # Or 'random', 'coupled', 'weighting' or 'unknown'.
  text: str
  difference: float | None = None
  right: list[float] | None = None  # The whole batch's weights.
  used: list[float] | None = None  # The loop's.

  def __bool__(self) -> bool:
    return self.cause is None

  def __repr__(self) -> str:
    return textwrap.fill(self.text, 80)


def check(gradient: Callable, superbatch: Any, k: int) -> Verdict:
  """Tests an accumulation loop, written in JAX, PyTorch or NumPy.

  Args:
    gradient: `gradient(superbatch, k)` runs the loop from the same weights each
      time, on any number of examples. It returns, in any pytree, the gradient
      that it would apply, or what plain SGD did to the weights.
    superbatch: a pytree of arrays, with a row per example.
    k: how many micro-batches to try; 2 or more.
  """
  if k < 2:
    raise ValueError(f'k={k} splits nothing. Check with k = 2 or more.')
  # Refuses, by its shapes, a superbatch that can't be split.
  shapes = jax.eval_shape(functools.partial(method.split, k=k), jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(np.shape(x), bool), superbatch))
  groups = np.arange(k * jax.tree.leaves(shapes)[0].shape[1]).reshape(k, -1)

  def run(groups: Sequence[np.ndarray]) -> Any:
    return gradient(take(superbatch, np.concatenate(groups)), len(groups))

  return diagnose(run, list(groups))


def take(batch: Any, positions: np.ndarray) -> Any:
  return jax.tree.map(lambda x: x[positions], batch)


def flatten(tree: Any) -> np.ndarray:
  """Copies all the arrays into one vector."""
  parts = [np.zeros(0)]
  for x in jax.tree.leaves(list(tree) if isinstance(tree, Iterator) else tree):
    x = x.detach().cpu().double() if hasattr(x, 'detach') else x  # PyTorch's.
    parts.append(np.asarray(x).ravel())
  return np.concatenate(parts, dtype=float)


def distance(x: np.ndarray, reference: np.ndarray) -> float:
  """Returns the norm of the difference, over the reference's norm."""
  gap = float(np.linalg.norm(x - reference))
  size = float(np.linalg.norm(reference))
  return gap / size if size else math.inf if gap else 0.0


def diagnose(run: Run, groups: list[np.ndarray]) -> Verdict:
  """Compares the micro-batches in `groups` with all their examples at once."""
  k, everything = len(groups), np.concatenate(groups)
  whole, split = flatten(run([everything])), flatten(run(groups))
  if not (whole.any() and np.isfinite(whole).all()):
    what = 'NaNs or infinities' if whole.any() else 'only zeros'
    return Verdict('unknown', (
        f'Nothing to compare: at k = 1 the result has '
        f'{what if whole.size else "no arrays"}. Return the gradient, from '
        'weights and examples at which it is finite and not zero.'))
  if split.shape != whole.shape or not np.isfinite(split).all():
    return Verdict('unknown', (
        f'At k = {k} the result has NaNs, infinities or another shape. If a '
        'micro-batch is all padding, its mean is 0 / 0: sum, and divide once.'))

  difference = distance(split, whole)
  verdict = functools.partial(Verdict, difference=difference)
  if difference <= FLOAT32:
    return verdict(None, f'k = {k} makes no difference ({difference:.0e} of '
                   f'the gradient). {_CAVEAT}')
  if max(distance(flatten(run([everything])), whole),
         distance(flatten(run(groups)), split)) > _REDUCED:
    return verdict('random', _RANDOM)

  fit = _Fit(run, groups, whole, split)
  misfit = max(fit.right_misfit, fit.used_misfit)
  tolerance = _REDUCED
  doubtful = any(_REDUCED < x <= _BFLOAT16 for x in (difference, misfit))
  if doubtful and _rounds_coarsely(run, groups[0], whole):
    tolerance = _BFLOAT16
  # Rounding is noise, which a fit to many weights would not explain.
  explained = fit.has_enough_weights and misfit < difference / 10
  if difference <= tolerance and not explained:
    return verdict(None, (
        f'k = {k} changes the gradient by {difference:.0e} of its size, which '
        "rounding in bfloat16 or at a GPU's default precision can explain. In "
        f'full float32, expect less than {FLOAT32:.0e}. {_CAVEAT}'))
  if fit.right_misfit > tolerance:
    return verdict('coupled', _COUPLED)
  if fit.used_misfit > tolerance:
    return verdict('unknown', (
        f'k = {k} changes the gradient by {difference:.2g} of its size, and no '
        'weighting of the micro-batches explains it. Look for something done '
        'per micro-step that belongs to the update: clipping, or the '
        'optimizer. Then try float32 and plain SGD.'))
  right, used = fit.right.tolist(), fit.used.tolist()
  return verdict('weighting', _weighting(right, used), right=right, used=used)


class _Fit:
  """The weights that make up the whole batch's gradient, and the loop's."""

  def __init__(
      self, run: Run, groups: list[np.ndarray], whole: np.ndarray,
      split: np.ndarray,
  ) -> None:
    k, sample = len(groups), np.arange(len(whole))
    if len(whole) * k > _MOST_NUMBERS:
      sample = np.random.default_rng(0).choice(sample, _MOST_NUMBERS // k)

    def call(*groups: np.ndarray) -> np.ndarray:
      return np.nan_to_num(flatten(run(groups))[sample])  # Padding is 0 / 0.

    pieces = np.stack([call(group) for group in groups], axis=1)
    right, used = [(pieces, whole[sample])], [(pieces, split[sample])]
    rank = np.linalg.matrix_rank(pieces, 1e-4 * np.linalg.norm(pieces))
    self.has_enough_weights = pieces.any(0).sum() == rank < pieces.any(1).sum()
    if not self.has_enough_weights:  # Anything would fit: add equations.
      right += _repeating(call, groups, pieces)
      # The loop's weights go with the places, so change who stands where.
      for order in np.arange(k), np.arange(k)[::-1]:
        for turn in (np.roll(order, i) for i in range(k)):
          used.append((pieces[:, turn], call(*(groups[i] for i in turn))))
    self.right, self.right_misfit = _solve(right)
    self.used, self.used_misfit = _solve(used)


def _repeating(
    call: Callable, groups: list[np.ndarray], pieces: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
  """A repeated micro-batch draws a mean towards itself, by its own weight."""
  k, everything = len(groups), np.concatenate(groups)
  whole, twice = call(everything), call(np.tile(everything, 2))
  # A mean has power 0, a sum 1, and a mean that is divided again -1.
  power = np.log2((np.linalg.norm(twice) or 1) / np.linalg.norm(whole))
  for i, group in enumerate(groups):
    drawn = call(np.concatenate([everything, group])) / (k + 1)**power
    yield np.outer(pieces[:, i] - drawn, np.eye(k)[i]), drawn * k**power - whole


def _solve(equations: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Any, float]:
  a, b = map(np.concatenate, zip(*equations, strict=True))
  weights = np.linalg.lstsq(a, b, rcond=None)[0]
  return weights, distance(a @ weights, b)


def _rounds_coarsely(run: Run, group: np.ndarray, whole: np.ndarray) -> bool:
  """Whether results are bfloat16, or change when each example comes thrice."""
  once, thrice = (flatten(run([np.tile(group, n)])) for n in (1, 3))
  noise = _solve([(np.nan_to_num(once)[:, None], np.nan_to_num(thrice))])[1]
  return FLOAT32 < noise < _BFLOAT16 or bool(
      (whole.astype(jnp.bfloat16) == whole).all())


def _weighting(right: list[float], used: list[float]) -> str:
  def listed(weights: list[float]) -> str:
    texts = [f'{round(x, 5) + 0:.3g}' for x in weights]
    if len(texts) > 8:
      texts[6:-1] = ['...']
    return ', '.join(texts)

  should, does = sum(right), sum(used)
  shares = [u / r for r, u in zip(right, used, strict=True) if r > 1e-4]
  if should < 0.9 or not shares:
    remedy = (
        'Those add up to less than 1, so even at k = 1 something is divided '
        'twice. Is the loss a mean where a sum is due? Return the sum, and '
        'divide by the count once.')
  elif should > 1.1 and not np.allclose(right, 1, atol=0.05):
    remedy = (
        'Those add up to more than 1, as if each gradient were clipped or '
        'normalised. Do that once, to the finished gradient.')
  elif min(shares) < 1e-3 * max(shares):
    remedy = 'Some are lost. Clear the accumulator only after the update.'
  elif does > 1.1 * should:
    remedy = 'Divide the sum by the count.'
  elif does < 0.9 * should:
    remedy = 'It divides too often. Divide the sum by the count, once.'
  else:
    remedy = ('A mean of means ignores the counts. Sum the loss, sum the '
              'count, and divide once.')
  equal = np.allclose(right, right[0], rtol=5e-3)
  return (
      f'Your loop weights the {len(used)} micro-batches {listed(used)}. The '
      f'whole batch weights them '
      f'{listed(right[:1]) + " each" if equal else listed(right)}. {remedy}')


_CAVEAT = (
    "A pass can't show everything: equal counts hide a mean of means, and Adam "
    'hides a wrong scale. A summed loss that is never divided is also the same '
    'for every k.')
_RANDOM = (
    'Two calls with the same input differ. Turn dropout off, as model.eval() '
    'does, and start each call from the same weights and a cleared '
    'accumulator.')
_COUPLED = (
    "The whole batch's gradient is no weighted sum of its micro-batches', so "
    'the examples affect each other. For BatchNorm, use GroupNorm or '
    'LayerNorm. For a contrastive loss, see docs/recipes.md. If it is dropout, '
    'whose masks depend on the split, no harm is done: check again after '
    'model.eval().')
