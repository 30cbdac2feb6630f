"""Tests someone's accumulation loop. This file can be copied out alone.

`check` tests one gradient, and `check_training` a whole loop. Both compare the
loop with the large batch, array by array, and allow for the rounding that they
measure in it. They need only NumPy.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
import dataclasses
import functools
import math
import sys
import textwrap
from typing import Any

import numpy as np

# As fractions of a result: float32's rounding stays below the first, and
# nothing above the second passes as rounding, whatever the precision.
FLOAT32, _COARSEST = 1e-4, 5e-2
_MARGIN = 4  # One sample of the rounding may be this many times another.
_FADING = 8e-3  # Less than momentum of 0.99 forgets in an update.
_MOST_NUMBERS = 2**23  # In the fit. Of a larger model it takes a sample.

# Gives the gradient for micro-batches, each named by its examples' positions.
Run = Callable[[Sequence[np.ndarray]], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
  """True if k makes no difference. It prints as its explanation."""

  cause: str | None
  text: str
  difference: float | None = None
  right: list[float] | None = None  # The whole batch's weights.
  used: list[float] | None = None  # The loop's.

  def __bool__(self) -> bool:
    return self.cause is None

  def __repr__(self) -> str:
    return textwrap.fill(self.text, 80)


def check(
    gradient: Callable, superbatch: Any, k: int, *, reference: Any = None
) -> Verdict:
  """Tests one update of an accumulation loop, in JAX, PyTorch or NumPy.

  Args:
    gradient: `gradient(superbatch, k)` runs the loop from the same weights each
      time, on any number of examples. It returns, in any pytree, the gradient
      that it would apply, or what plain SGD did to the weights.
    superbatch: a pytree of arrays, with a row per example.
    k: how many micro-batches to try; 2 or more.
    reference: the true result. A loop that differs from it fails, even if k
      changes nothing.
  """
  rows = _count_rows(superbatch)
  if k < 2 or not rows or rows % k:
    raise ValueError(f'Cannot split {rows} examples into k = {k}. Check with '
                     'k = 2 or more, and pad the examples to a multiple of k.')

  def run(groups: Sequence[np.ndarray]) -> Any:
    return gradient(take(superbatch, np.concatenate(groups)), len(groups))

  alike = all((x == x[:1]).all() for x in _leaves(superbatch).values())
  return diagnose(run, np.split(np.arange(rows), k), reference, alike)


def check_training(
    train: Callable, data: Any, micro_batch_size: int, k: int
) -> Verdict:
  """Tests a whole loop, with its optimizer, clipping, schedule and shuffle.

  Args:
    train: `train(data, micro_batch_size, k)` trains for one epoch, from the
      same first weights and seeds each time, and returns the last weights in
      any pytree. It is compared with `train(data, micro_batch_size * k, 1)`.
    data: a pytree of arrays with a row per example, or a list of examples. Up
      to three superbatches of it are used, and two are needed.
    micro_batch_size: examples per forward pass.
    k: micro-batches per update; 2 or more.
  """
  size = micro_batch_size * k
  # A short list of arrays, such as [images, labels], is a pytree.
  is_list = isinstance(data, list) and (
      len(data) >= 2 * size or not all(hasattr(x, 'shape') for x in data))
  rows = len(data) if is_list else _count_rows(data)
  if k < 2 or not 0 < 2 * size <= rows:
    raise ValueError(
        f'Cannot check {rows} examples in updates of {micro_batch_size} x {k}. '
        'It takes k = 2 or more, and two superbatches or more.')

  def run(positions: np.ndarray, batch_size: int, k: int = 1) -> Any:
    chosen = [data[i] for i in positions] if is_list else take(data, positions)
    return train(chosen, batch_size, k)

  # The data's own remainder, if it has one, is what the loop will meet.
  part = rows % size or micro_batch_size * (k // 2)
  lengths = {
      'first_update': size,
      'later_updates': size * min(rows // size, 3),
      'remainder': size * min((rows - part) // size, 2) + part}
  try:
    return _follow(run, lengths, micro_batch_size, k)
  except _NoComparison as error:
    return Verdict('unknown', str(error))


def take(batch: Any, positions: np.ndarray) -> Any:
  """Returns those rows of each array."""
  return _map(lambda _, x: x[positions], batch)


def diagnose(
    run: Run, groups: list[np.ndarray], reference: Any = None,
    alike: bool = False,
) -> Verdict:
  """Compares the micro-batches in `groups` with all their examples at once.

  `alike` says that all the examples are equal, so their gradients must be too.
  """
  try:
    return _Update(run, groups, alike).judge(reference)
  except _NoComparison as error:
    return Verdict('unknown', str(error))


def bytes_to_diagnose(numbers: int, k: int) -> int:
  """About 13 results in float64, and 5 of the fit's sample, with LAPACK's."""
  return 8 * (13 * numbers + 5 * min(k * numbers, _MOST_NUMBERS))


class _NoComparison(Exception):
  """A result is empty, not finite, or of the wrong shape."""


def _map(f: Callable, tree: Any, path: tuple = ()) -> Any:
  """Rebuilds a pytree from `f(name, leaf)`."""
  # Only a program that has imported JAX can hold one of its registered types.
  jax = sys.modules.get('jax')
  if jax and type(tree) not in (dict, list, tuple):
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    if not (pairs and pairs[0][1] is tree):
      name = functools.partial(jax.tree_util.keystr, simple=True, separator='.')
      return structure.unflatten(
          _map(f, x, (*path, name(keys))) for keys, x in pairs)

  if isinstance(tree, Mapping):
    items = {key: _map(f, x, (*path, key)) for key, x in tree.items()}
    kind: Any = dict if hasattr(tree, 'default_factory') else type(tree)
    return kind(items)
  if isinstance(tree, list | tuple):
    children = [_map(f, x, (*path, i)) for i, x in enumerate(tree)]
    return getattr(tree, '_make', type(tree))(children)  # Named tuples too.
  return None if tree is None else f('.'.join(map(str, path)), tree)


def _leaves(tree: Any) -> dict[str, Any]:
  found: dict[str, Any] = {}

  def note(name: str, leaf: Any) -> Any:
    name = name.removesuffix('.value')  # NNX keeps each array in a box.
    found[f'{name} ({len(found)})' if name in found else name] = leaf
    return leaf

  _map(note, list(tree) if isinstance(tree, Iterator | ValuesView) else tree)
  return found


def _count_rows(batch: Any) -> int:
  shapes = {name: tuple(getattr(x, 'shape', ()))
            for name, x in _leaves(batch).items()}
  lengths = {shape[:1] for shape in shapes.values()}
  if len(lengths) != 1 or lengths == {()}:
    raise ValueError(
        f'Cannot split {textwrap.shorten(str(shapes), 400)}. Each must be an '
        'array with a row per example. Keep anything else out of the batch.')
  return lengths.pop()[0]


def _arrays(tree: Any) -> dict[str, np.ndarray]:
  """Copies a result, which the loop's next call may overwrite."""
  arrays = {}
  for name, x in _leaves(tree).items():
    if hasattr(x, 'detach'):  # PyTorch's, which may be sparse or on a GPU.
      x = x.detach().cpu().to_dense().double().numpy()
    if not str(getattr(x, 'dtype', '')).startswith('key'):  # JAX's random keys.
      arrays[name] = np.array(x, float).ravel()
  return {name: x for name, x in arrays.items() if x.size}


class _Baseline:
  """The large batch's result, and how far rounding may move each array.

  Differences are sums of absolute values. Unlike sums of squares, those are not
  swayed by the rare number that rounds the other way, or whose sign Adam flips.

  Attributes:
    whole: all the numbers, in one vector.
    reach: how far other examples move each array. It is the scale for
      differences, and for weights it is far below their size.
    grid: for each array, the steps between the values it can take, added up.
    rounding: for each array, the difference that rounding explains.
    jump: the most that rounding was seen to move any one number.
  """

  def __init__(self, result: Any) -> None:
    arrays = _arrays(result)
    if not arrays:
      raise _NoComparison('Nothing to compare: the result has no arrays.')
    self.sizes = {name: x.size for name, x in arrays.items()}
    self.counts = np.array(list(self.sizes.values()))
    self.whole = self.read(arrays, 'At k = 1 the result')

  def read(self, result: Any, subject: str = '', fill: Any = 0) -> np.ndarray:
    """Lines a result up with `whole`. It fills NaNs, or blames `subject`."""
    arrays = _arrays(result)
    if arrays.keys() <= self.sizes.keys():  # PyTorch leaves out unused arrays.
      arrays = {name: arrays.get(name, np.zeros(size))
                for name, size in self.sizes.items()}

    x = np.concatenate(list(arrays.values()))
    if len(x) != self.counts.sum():
      raise _NoComparison(f'{subject or "One result"} has {len(x)} numbers, '
                          f"and the large batch's has {self.counts.sum()}.")
    if subject and not np.isfinite(x).all():
      raise _NoComparison(
          f'{subject} has NaNs or infinities. One possible cause is a '
          'micro-batch of padding alone, whose mean is 0 / 0.')
    return np.where(np.isfinite(x), x, fill)

  def per_array(self, x: np.ndarray) -> np.ndarray:
    return np.add.reduceat(np.abs(x), np.cumsum(self.counts) - self.counts)

  def set_scale(self, others: list[np.ndarray], most: Any = math.inf) -> None:
    """Takes the reach and the grid from results for other examples."""
    spread = np.max([self.per_array(x - self.whole) for x in others], axis=0)
    self.reach = np.minimum(spread, most)
    grid = functools.reduce(np.fmin, map(_last_bit, [self.whole, *others]))
    self.grid, self.jump = self.per_array(np.nan_to_num(grid)), 0.0

    # An array whose true gradient is zero holds only the others' rounding.
    share = self.reach.sum() * self.counts / len(self.whole)
    self.rounding = FLOAT32 * self.reach + 1e-6 * share

  def measure(self, *probes: Callable[[int], np.ndarray]) -> None:
    """Allows for the loop's rounding. `probe(n)` repeats each example n times.

    That leaves a mean as it was, except that thirds round differently.
    """
    noise = np.zeros(len(self.counts))
    for probe in probes:
      # A sum does change, as n, and a penalty's share as 1 / n. Take that out.
      once = probe(1)
      twice, thrice = probe(2) - once, probe(3) - once
      seen = np.maximum(np.abs(twice), np.abs(thrice))
      left = min(thrice - 2 * twice, thrice - 4 / 3 * twice, key=_total)
      seen = np.abs(left) if _total(left) < _total(seen) / 30 else seen

      # What is left is no rounding if it is large, as with dropout.
      scale = max(_total(once - self.whole), self.reach.sum())
      if seen.sum() >= _COARSEST * scale:
        continue
      own = self.per_array(seen) * self.reach.sum() / scale
      typical = self.reach * seen.sum() / scale

      # Where the true gradient is zero, Adam makes a whole move of rounding.
      only_rounding = own > np.maximum(30 * typical, self.reach / 30)
      noise = np.max([noise, own, typical, self.reach * only_rounding], axis=0)
      self.jump = max(self.jump, seen.max())

    # A grid that is coarser than bfloat16's excuses no more than bfloat16's.
    steps = np.minimum(2 * self.grid, self.reach / 2**7)
    self.rounding += _MARGIN * noise + steps

  def differing(self, x: np.ndarray, slack: float = 1) -> np.ndarray:
    """Tells, for each array, whether it is off by more than rounding."""
    # A small array may have a number or two that round the other way by chance.
    gap = self.per_array(x - self.whole)
    return gap > slack * self.rounding + 2 * self.jump

  def is_far(self, x: np.ndarray) -> bool:
    return _total(x - self.whole) > _COARSEST * self.reach.sum()

  def is_random(self, x: np.ndarray, again: np.ndarray) -> bool:
    # A GPU may add in another order on each call, which is only rounding.
    harmless = 1e-2 * self.reach + 1e-3 * self.reach.sum()
    return bool((self.per_array(x - again) > harmless).any())

  def name(self, differing: np.ndarray) -> str:
    """Names the arrays that differ, if others that could differ do not."""
    sensitive = self.rounding < self.reach / 10
    if not (differing.any() and (sensitive & ~differing).any()):
      return ''
    names = [x for x, bad in zip(self.sizes, differing, strict=True) if bad]
    return (f'The difference shows in {len(names)} of the {len(differing)} '
            f'arrays: {_shortened(names, 16)}. ')


def _last_bit(x: np.ndarray) -> np.ndarray:
  """Returns the value of each number's lowest set bit; NaN for a zero."""
  fraction, exponent = np.frexp(np.abs(x))
  bits = np.ldexp(fraction, 53).astype(np.int64)
  return np.where(x == 0, np.nan, np.ldexp(bits & -bits, exponent - 53))


def _total(x: np.ndarray) -> float:
  return float(np.abs(x).sum())


def _distance(x: np.ndarray, reference: np.ndarray) -> float:
  """Returns the norm of the difference, over the reference's norm."""
  gap = float(np.linalg.norm(x - reference))
  size = float(np.linalg.norm(reference))
  return gap / size if size else math.inf if gap else 0.0


def _shortened(texts: list[str], most: int) -> str:
  if len(texts) > most:
    texts = [*texts[:most - 2], '...', texts[-1]]
  return ', '.join(texts)


def _follow(
    run: Callable, lengths: dict[str, int], micro_batch_size: int, k: int
) -> Verdict:
  """Compares a whole loop with the large batch on each prefix of the data."""
  size = micro_batch_size * k
  bases = {cause: _Baseline(run(np.arange(length), size))
           for cause, length in lengths.items()}
  read = bases['first_update'].read
  a, b = np.split(np.arange(2 * size), 2)
  after_a = bases['first_update'].whole
  after_b = read(run(b, size), "The second superbatch's result")
  others = [after_b, *(base.whole for base in bases.values())]
  if all(np.array_equal(x, after_a) for x in others):
    return Verdict('unknown', _MOTIONLESS)

  def repeated(examples: np.ndarray, updates: int, n: int) -> np.ndarray:
    rows = n * micro_batch_size
    return read(run(np.resize(examples, updates * rows), rows))

  worst = 0.0
  for cause, base in bases.items():
    prefix = np.arange(lengths[cause])
    split = read(run(prefix, micro_batch_size, k), f'At k = {k} the result')
    base.set_scale(others)
    difference = _total(split - base.whole) / base.reach.sum()
    worst = max(worst, difference)

    if base.differing(split).any():
      if (base.is_random(base.whole, read(run(prefix, size))) or
          base.is_random(split, read(run(prefix, micro_batch_size, k)))):
        return Verdict('random', _RANDOM, difference)
      # Over several updates, only copies of one example survive a shuffle.
      updates = math.ceil(len(prefix) / size)
      base.measure(
          functools.partial(repeated, a[:micro_batch_size], 1),
          functools.partial(repeated, b[:micro_batch_size], 1),
          functools.partial(repeated, a[:1], updates))

    differing = base.differing(split)
    observed = (
        f'After {len(prefix)} examples, in updates of {size}, the weights at '
        f"k = {k} differ from the large batch's by {difference:.2g} of what "
        f'other data moves them. {base.name(differing)}')
    if differing.any():
      return Verdict(cause, observed + _STAGES[cause], difference)
    if base.is_far(split):
      return Verdict('unknown', observed + _TOO_COARSE, difference)

    # An accumulator that is never cleared does the same at k = 1. But then A, B
    # moves by 2A + B, so swapping them changes as much as B in place of A does.
    if cause == 'later_updates':
      ab, ba = (read(run(x, size)) for x in (np.r_[a, b], np.r_[b, a]))
      moved_again = _total(ab - after_a) > _total(after_a - after_b) / 2 > 0
      if moved_again and _distance(ab - ba, after_a - after_b) < _FADING:
        return Verdict(cause, _NEVER_CLEARED, difference)

  return Verdict(None, (
      f'k = {k} makes no difference to the first update, to later ones or to a '
      f'last, short one ({worst:.0e} of what other data moves the weights). '
      f'{_CAVEAT} An error that is the same at k = 1, as a missing zero_grad() '
      'is, can go unseen too.'), worst)


class _Update:
  """One update's result, whole and split, and the search for their difference.

  Attributes:
    others: results for other batches of the same size, which is compiled.
    like_weights: whether those, and the loop's, are all near the whole batch's.
  """

  def __init__(self, run: Run, groups: list[np.ndarray], alike: bool) -> None:
    self.run, self.groups, self.k = run, groups, len(groups)
    self.everything = np.concatenate(groups)
    self.base = base = _Baseline(run([self.everything]))
    self.whole = whole = base.whole
    if not whole.any():
      raise _NoComparison(_ZEROS)
    self.split = base.read(run(groups), f'At k = {self.k} the result')

    # Padding alone may give NaNs, which must not count as a change.
    self.others = others = [
        base.read(run([np.resize(x, len(self.everything))]), fill=whole)
        for x in (groups[0], groups[-1], groups[0][:1])]
    self.like_weights = all(
        _distance(x, whole) < 0.1 for x in [self.split, *others[:2]])

    # Equal examples give equal results, and so may a single clipped number.
    constant = all(_distance(x, whole) < 1e-6 for x in others)
    pinned = constant and len(whole) == 1
    base.set_scale([0 * whole] if alike or pinned else others,
                   most=base.per_array(whole))

    # Without a limit on the norm, fewer examples would give a larger gradient.
    growth = max(map(np.linalg.norm, others)) / np.linalg.norm(whole)
    self.clipped = abs(growth - 1) < 4e-3 and not alike and (
        pinned or not self.like_weights)

  def call(self, *groups: np.ndarray) -> np.ndarray:
    return self.base.read(self.run(groups))

  def repeated(self, group: np.ndarray, n: int) -> np.ndarray:
    return self.call(np.tile(group, n))

  def judge(self, reference: Any) -> Verdict:
    base, split = self.base, self.split
    difference = _distance(split, self.whole)
    truth = self.whole
    if reference is not None:
      truth = base.read(reference, 'The reference')
    elif not (base.reach.any() or difference):
      return Verdict('unknown', _MOTIONLESS, difference)

    changed = base.differing(split).any()
    if changed and (base.is_random(self.whole, self.call(self.everything)) or
                    base.is_random(split, self.call(*self.groups))):
      return Verdict('random', _RANDOM, difference)
    if changed or base.differing(truth).any():
      base.measure(*(functools.partial(self.repeated, group)
                     for group in (self.groups[0], self.groups[-1])))
    if changed and (fault := self.fault(difference)) is not None:
      return dataclasses.replace(fault, difference=difference)

    # A reference may be more precise in its forward pass too, hence the slack.
    differing = base.differing(truth, slack=3)
    if differing.any() or base.is_far(truth):
      return _against(split, truth, base.name(differing))
    return Verdict(None, ''.join([
        f'k = {self.k} makes no difference ',
        "beyond this loop's rounding " if changed else '',
        f'({difference:.0e} of the result). ',
        '' if reference is None else 'It matches the reference. ',
        _CLIPPED if self.clipped else '', _CAVEAT,
        _NO_REFERENCE if reference is None else '']), difference)

  def fault(self, difference: float) -> Verdict | None:
    """Explains a difference, or returns None if it is rounding."""
    base, differing = self.base, self.base.differing(self.split)
    arrays = differing if differing.any() else ~differing
    fit = _Fit(self, np.repeat(arrays, base.counts))
    gap, reach, rounding, grid = (x[arrays].sum() for x in (
        base.per_array(self.split - self.whole), base.reach, base.rounding,
        base.grid * fit.has_enough_numbers))

    # Rounding is noise, which a fit to many numbers would not explain. But it
    # does explain a divisor that was rounded to bfloat16, by less than 1%.
    misfit = max(fit.right_misfit, fit.used_misfit)
    explained = fit.has_enough_numbers and gap > max(4 * misfit, reach / 100)
    if not (differing.any() or base.is_far(self.split) or explained):
      return None

    only = base.name(differing)
    tolerance = min(rounding + grid, gap / 4, reach / 10)
    may_be_chance = self.like_weights and not fit.has_enough_numbers
    if misfit <= tolerance and not may_be_chance:
      return _weighting(fit.right, fit.used, only)

    # Adam's first move, and a limit on each value, give many numbers one size.
    sizes = np.abs(self.whole[self.whole != 0])
    at_limit = np.count_nonzero(sizes > 0.995 * sizes.max())
    few = not fit.has_enough_numbers
    if self.like_weights:
      cause, guess = 'unknown', _WEIGHTS
    elif at_limit > 2 + len(sizes) / 20 or (few and self.clipped):
      cause, guess = 'unknown', _SATURATED
    elif grid > max(fit.right_misfit, reach / 100):
      cause, guess = 'unknown', _TOO_COARSE
    elif self.is_coupled(fit, tolerance):
      cause, guess = 'coupled', _COUPLED + (_FEW if few else '')
    else:
      cause, guess = 'unknown', _NO_WEIGHTING
    return Verdict(cause, (
        f'k = {self.k} changes the result by {difference:.2g} of its size. '
        f'{only}{guess}'))

  def is_coupled(self, fit: '_Fit', tolerance: float) -> bool:
    """Whether an example's share depends on the batch around it."""
    misfit = fit.right_misfit
    if fit.has_enough_numbers:
      # A repeated micro-batch brings in any term that ignores the examples.
      basis = np.column_stack([fit.pieces, self.others[0][fit.sample]])
      _, misfit = fit.solve([(basis, fit.whole)])
    if misfit <= tolerance:
      return False

    # If the loop's result is a weighted sum, nothing bends the gradient on its
    # way out, so the misfit comes from the loss. So it does if order matters.
    turned = fit.call(np.roll(self.everything, 1)) - fit.whole
    return (fit.used_misfit < min(tolerance, misfit / 4) or
            np.abs(turned).mean() * fit.count > max(tolerance, misfit / 4))


class _Fit:
  """The weights that make up the whole batch's gradient, and the loop's.

  Each should be a weighted sum of the micro-batches' own gradients, `pieces`.
  A least-squares fit finds both sets of weights.
  """

  def __init__(self, update: _Update, chosen: np.ndarray) -> None:
    groups, k, sample = update.groups, update.k, np.flatnonzero(chosen)
    if len(sample) * k > _MOST_NUMBERS:
      sample = np.random.default_rng(0).choice(sample, _MOST_NUMBERS // k)
    self.update, self.sample, self.count = update, sample, chosen.sum()

    self.pieces = pieces = np.stack([self.call(x) for x in groups], axis=1)
    self.whole, split = update.whole[sample], update.split[sample]
    right, used = [(pieces, self.whole)], [(pieces, split)]

    # Returned weights are all nearly equal, so the rank is that of the gaps.
    real = pieces[:, pieces.any(axis=0)]
    gaps = real[:, 1:] - real[:, :1]
    rank = gaps.size and np.linalg.matrix_rank(gaps, 1e-4 * np.abs(gaps).max())
    self.has_enough_numbers = (
        rank == gaps.shape[1] < np.count_nonzero(pieces.any(axis=1)) - 2)
    if not self.has_enough_numbers:  # Anything would fit, so add equations.
      right += self.repeating()
      # The loop's weights go with the places, so change who stands where.
      for order in np.arange(k), np.arange(k)[::-1]:
        for turn in (np.roll(order, i) for i in range(k)):
          used.append((pieces[:, turn], self.call(*(groups[i] for i in turn))))

    self.right, self.right_misfit = self.solve(right)
    self.used, misfit = self.solve(used)
    # A result that is k times too large rounds k times as much.
    excess = _total(split) / (_total(self.whole) or 1)
    self.used_misfit = misfit / max(1, excess)

  def call(self, *groups: np.ndarray) -> np.ndarray:
    return self.update.call(*groups)[self.sample]

  def solve(self, equations: list[tuple]) -> tuple[np.ndarray, float]:
    a, b = map(np.concatenate, zip(*equations, strict=True))
    weights = np.linalg.lstsq(a, b, rcond=None)[0]
    return weights, float(np.abs(a @ weights - b).mean() * self.count)

  def repeating(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A repeated micro-batch draws a mean towards itself, by its own weight."""
    k, everything, whole = self.update.k, self.update.everything, self.whole
    twice = _total(self.call(np.tile(everything, 2)))
    # A mean has power 0, a sum 1, and a mean that is divided again -1.
    power = np.log2((twice or 1) / (_total(whole) or 1))
    for i, group in enumerate(self.update.groups):
      drawn = self.call(np.concatenate([everything, group])) / (k + 1)**power
      pull = np.outer(self.pieces[:, i] - drawn, np.eye(k)[i])
      yield pull, drawn * k**power - whole


# What the reports say: first what was seen, and then what may have caused it.


def _weighting(right: np.ndarray, used: np.ndarray, only: str) -> Verdict:
  """Shows the weights, and says what would give such weights."""
  should, does = right.sum(), used.sum()
  counted = right > 1e-2 * right.max()
  shares = np.abs(used[counted] / right[counted])
  kept = np.count_nonzero(shares > 2e-2 * shares.max(initial=0))
  is_sum = np.allclose(right[counted], 1, atol=0.05)
  undivided = np.allclose(used[counted], 1, atol=0.02)

  if kept < len(shares):
    guess = (f'So it counts only {kept} of {len(shares)}. Either the others '
             'never reach the model, or the accumulator is cleared too early.')
  elif should > 1.02 and not is_sum:
    # The pieces were shrunk. A loop that averages them as they are shrank its
    # own too; any other weights may come from clipping the finished gradient.
    guess = _CLIPPED_EARLY if abs(does - 1) < 1e-3 else _HIDDEN_WEIGHTS
  elif should < 0.9:
    guess = _DIVIDED_TWICE
  elif undivided and not is_sum:
    guess = 'Divide the sum by the count.'
  elif abs(does / should - 1) > 0.02:
    guess = (f'In all, that is {does / should:.3g} times what is due. Either '
             f'it divides too {"little" if does > should else "often"}, or a '
             'rate or other factor depends on k or on the micro-step.')
  elif np.allclose(used[counted], used[counted].mean(), rtol=0.02):
    guess = _MEAN_OF_MEANS
  else:
    guess = 'Compare what the loop counts with the terms of its loss.'

  equal = np.allclose(right, right[0], rtol=5e-3)
  due = f'{_listed(right[:1])} each' if equal else _listed(right)
  text = (f'{only}Your loop weights the {len(used)} micro-batches '
          f'{_listed(used)}. The whole batch weights them {due}. {guess}')
  return Verdict('weighting', text, None, right.tolist(), used.tolist())


def _against(result: np.ndarray, truth: np.ndarray, only: str) -> Verdict:
  difference = _distance(result, truth)
  factor = result @ truth / (truth @ truth or math.inf)
  guess = 'So the loss, the mask or the weights may differ between the two.'
  if factor and _distance(factor * truth, result) < difference / 10:
    guess = (
        f'It is {factor:.3g} times the reference. Possible causes: a count '
        'that is not the number of terms in the loss, a sum that is never '
        'divided, or a learning rate or sign that only one of them has.')
  return Verdict('unknown', (
      'k changes nothing, but the result differs from the reference by '
      f'{difference:.2g} of its size. {only}{guess}'), difference)


def _listed(weights: np.ndarray) -> str:
  return _shortened([f'{round(x, 5) + 0:.3g}' for x in weights.tolist()], 8)


_CAVEAT = (
    "A pass can't show everything: equal counts hide a mean of means, and "
    'clipping and Adam hide a wrong scale.')
_NO_REFERENCE = ' An error that is the same at every k needs reference=.'
_CLIPPED = (
    'But fewer examples give a result of the same norm, so it seems to be '
    'clipped or normalised. That hides a gradient that is k times too large: '
    'check again without it. ')
_RANDOM = (
    'Two calls with the same input differ. Possible causes: dropout or a '
    'shuffle with no seed; or weights, an optimizer or an accumulator left '
    'over from the last call. Turn dropout off, as model.eval() does, and '
    'start each call afresh.')
_ZEROS = (
    'Nothing to compare: at k = 1 the result has only zeros. Return the '
    'gradient, or the weights after minus before at a rate such as 1.')
_MOTIONLESS = (
    'Nothing to compare: the result is the same for any examples. Possible '
    'causes: the weights are never updated; their moves are lost in rounding; '
    'the first weights are returned. Or the loop ignores the data it is given.')
_WEIGHTS = (
    'Other examples change it little too, as if it were the weights. If so, '
    'return after minus before, from plain SGD at a rate such as 1.')
_TOO_COARSE = (
    'But the numbers are so coarse that a mistake would be lost in rounding. '
    'Use float32, and a larger learning rate.')
_SATURATED = (
    "Its numbers keep to one size, as after Adam's first step or a limit on "
    'each value. That hides the cause. Use plain SGD, or check_training.')
_NO_WEIGHTING = (
    'No weighting of the micro-batches explains it. The result may not be a '
    'gradient: use plain SGD and return after minus before, or use '
    'check_training. Or something that belongs to the update may be done per '
    'micro-step: the optimizer, a penalty, weight decay or clipping.')
_COUPLED = (
    "The whole batch's gradient is no weighted sum of its micro-batches', so "
    "an example's share depends on the batch around it. Possible causes: "
    'BatchNorm (use GroupNorm or LayerNorm); a loss that compares examples, '
    'such as a contrastive one; or dropout, whose masks depend on the split '
    'and do no harm (check again after model.eval()).')
_FEW = ' With so few numbers, clipping or Adam would look the same.'
_CLIPPED_EARLY = (
    "Those add up to more than 1, as if each micro-batch's gradient were "
    'clipped or normalised. If so, do that once, to the finished gradient.')
_HIDDEN_WEIGHTS = (
    'Both seem to be rescaled by a limit on the norm, which may be as it '
    'should be, but hides the cause: a mean of means, for one, or a wrong '
    'divisor. To see which, check again without that limit.')
_DIVIDED_TWICE = (
    'Those add up to less than 1, so even at k = 1 something is divided twice. '
    'Is the loss a mean where a sum is due? Return the sum, and divide by the '
    'count once.')
_MEAN_OF_MEANS = (
    'That is what a mean of means does: it ignores the counts. Sum the loss, '
    'sum the count, and divide once.')
_NEVER_CLEARED = (
    "The second update applies the first one's gradient again, in full, even "
    'at k = 1. Possible causes: an accumulator that is never cleared; or, '
    'harmlessly, momentum or an average of weights with a decay above 0.99.')
_STAGES = {
    'first_update': (
        'That is the first update. Possible causes: a mean of means or a wrong '
        'divisor; clipping or a schedule that acts per micro-step; BatchNorm; '
        'dropout. `check` tells more.'),
    'later_updates': (
        'The first update agreed. Possible causes: an accumulator that is '
        'never cleared; a schedule or average that counts micro-steps; a '
        'shuffle that depends on the batch size; or a wrong weighting that '
        'Adam, clipping, a warm-up or equal counts hid at first.'),
    'remainder': (
        'The full updates agreed, and the last is short. Possible causes: it '
        'is dropped; it is divided by k; or a short micro-batch in it counts '
        'as a full one.')}
