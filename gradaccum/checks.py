"""Tests someone's accumulation loop. This file can be copied out alone.

`check` tests one gradient, and `check_training` a whole loop. Both compare the
loop with the large batch, array by array, and measure its rounding error. They
pass a difference near that error, fail one far above it, and otherwise say that
they can't tell. They need only NumPy.
"""

from collections.abc import Callable, Iterator, Mapping, ValuesView
import dataclasses
import functools
import itertools
import math
import sys
import textwrap
from typing import Any

import numpy as np

# As fractions of a result: float32's rounding stays below the first, nothing
# above the second passes, and the third is gross at any precision.
FLOAT32, _MOST_PASSED, _GROSS = 1e-4, 0.05, 0.15
_PASS, _FAIL = 4, 16  # The limits, as multiples of the measured rounding error.


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
  """True if the loop passes. It prints as its explanation."""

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
    superbatch: a list of examples, or a pytree of arrays that has the examples
      on the first axis.
    k: how many micro-batches to try; 2 or more.
    reference: the true result. A loop that differs from it fails, even if k
      changes nothing.
  """
  count, select = _examples(superbatch)
  if k < 2 or not count or count % k:
    raise ValueError(f'Cannot split {count} examples into k = {k}. Check with '
                     'k = 2 or more, and pad the examples to a multiple of k.')

  def run(*groups: np.ndarray) -> Any:  # Each lists a micro-batch's examples.
    return gradient(select(np.concatenate(groups)), len(groups))

  copies: Any = dict(_arrays(select(np.zeros(count, int))))  # Of example 0.
  alike = all(np.array_equal(x, copies.get(n)) for n, x in _arrays(superbatch))
  try:
    return _Update(run, np.split(np.arange(count), k), alike).judge(reference)
  except _NoComparison as error:
    return Verdict('unknown', str(error))


def check_training(
    train: Callable, data: Any, micro_batch_size: int, k: int
) -> Verdict:
  """Tests a whole loop, with its optimizer, clipping, schedule and shuffle.

  Args:
    train: `train(data, micro_batch_size, k)` trains for one epoch, from the
      same first weights and seeds each time, and returns the last weights in
      any pytree. It is compared with `train(data, micro_batch_size * k, 1)`.
    data: two superbatches or more, in either form that `check` takes.
    micro_batch_size: examples per forward pass.
    k: micro-batches per update; 2 or more.
  """
  size = micro_batch_size * k
  count, select = _examples(data)
  if k < 2 or not 0 < 2 * size <= count:
    raise ValueError(
        f'Cannot check {count} examples in updates of {micro_batch_size} x {k}.'
        ' It takes k = 2 or more, and two superbatches or more.')

  def run(positions: np.ndarray, batch_size: int = size, k: int = 1) -> Any:
    return train(select(positions), batch_size, k)

  try:
    return _judge_training(run, count, micro_batch_size, k)
  except _NoComparison as error:
    return Verdict('unknown', str(error))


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


def _examples(data: Any) -> tuple[int, Callable[[np.ndarray], Any]]:
  """Returns the number of examples, and a function that selects by position."""
  is_list = isinstance(data, list)
  shapes = {name: tuple(getattr(x, 'shape', ()))
            for name, x in _leaves(data[:8] if is_list else data).items()}
  lengths = {shape[:1] for shape in shapes.values()}
  aligned = len(lengths) == 1 and lengths != {()}

  # A list holds examples, unless it looks like [images, labels]: arrays of one
  # length, which are fewer than four or differ in shape.
  if is_list:
    kinds = {str([getattr(x, 'shape', ()) for x in _leaves(item).values()])
             for item in data[:8]}
    if not aligned or (len(data) >= 4 and len(kinds) == 1):
      return len(data), lambda chosen: [data[i] for i in chosen]
  if not aligned:
    raise ValueError(
        f'Cannot split {textwrap.shorten(str(shapes), 400)}. Each must be an '
        'array with the examples on its first axis. Keep anything else out.')
  return lengths.pop()[0], lambda chosen: _map(lambda _, x: x[chosen], data)


def _arrays(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
  """Yields each array, flat and by name. It avoids copies where it can."""
  for name, x in _leaves(tree).items():
    if hasattr(x, 'detach'):  # PyTorch's, which may be sparse or on a GPU.
      x = x.detach().cpu().to_dense()
      x = x.float() if x.element_size() < 4 else x  # NumPy has no bfloat16.
    if not str(getattr(x, 'dtype', '')).startswith('key'):  # JAX's random keys.
      yield name, np.asarray(x).ravel()


class _Sampler:
  """Reads results into vectors. Of a large array it keeps one number in 16."""

  def __init__(self, result: Any) -> None:
    result = list(result) if isinstance(result, Iterator) else result
    self.sizes = {name: x.size for name, x in _arrays(result) if x.size}
    if not self.sizes:
      raise _NoComparison("Can't tell: the result has no arrays. " + _RETURN)

    sizes, rng = np.array(list(self.sizes.values())), np.random.default_rng(0)
    self.strides = np.clip(sizes // 4096, 1, 16)
    self.counts = sizes // self.strides
    self.picks = [stride * np.arange(n) + rng.integers(stride, size=n)
                  for stride, n in zip(self.strides, self.counts, strict=True)]
    self.norms: list[float] = []  # Of each result, over all its numbers.
    self.first = self.read(result, "Can't tell: at k = 1 the result")

  def read(self, result: Any, subject: str = '', fill: Any = 0) -> np.ndarray:
    """NaNs end the check with a report on `subject`, or else become `fill`."""
    arrays = {name: x for name, x in _arrays(result) if x.size}
    if arrays.keys() <= self.sizes.keys():  # PyTorch leaves out unused arrays.
      arrays = {name: arrays.get(name, np.broadcast_to(0.0, size))
                for name, size in self.sizes.items()}
    sizes, due = [x.size for x in arrays.values()], list(self.sizes.values())
    if sizes != due:
      raise _NoComparison(
          f"Can't tell: arrays of sizes {_listed(sizes)} can't be compared "
          f"with the large batch's, of {_listed(due)}. Return the same arrays.")

    self.norms.append(math.hypot(
        *(np.linalg.norm(x.astype(float)) for x in arrays.values())))
    if subject and not math.isfinite(self.norms[-1]):
      raise _NoComparison(
          f'{subject} has NaNs or infinities. Look for a micro-batch of '
          'padding alone, whose mean is 0 / 0.')
    x = np.concatenate([
        x[picks].astype(float)
        for x, picks in zip(arrays.values(), self.picks, strict=True)])
    return np.where(np.isfinite(x), x, fill)

  def per_array(self, x: np.ndarray) -> np.ndarray:
    """Estimates each whole array's sum of absolute values."""
    starts = np.cumsum(self.counts) - self.counts
    return np.add.reduceat(np.abs(x), starts) * self.strides

  def distance(self, x: np.ndarray, reference: np.ndarray) -> float:
    """Returns the norm of the difference, over the reference's norm."""
    gap, size = (self.per_array(y**2).sum() for y in (x - reference, reference))
    return math.sqrt(gap / size) if size else math.inf if gap else 0.0


class _Baseline:
  """The large batch's result, and how far rounding may move each array.

  Differences are sums of absolute values. Unlike sums of squares, those are not
  swayed by the rare number that rounds the other way, or whose sign Adam flips.

  Attributes:
    scale: how far the results for other examples are from each array. Unlike
      the array's size, that is the same for new weights as for their change.
    grid: for each array, the spacing of its numbers' possible values, summed.
    noise: for each array, the measured rounding error.
    jump: the largest measured rounding error of any one number.
  """

  def __init__(self, sampler: _Sampler, others: list[np.ndarray],
               whole: np.ndarray, most: Any = math.inf) -> None:
    self.sampler, self.whole = sampler, whole
    self.scale = np.minimum(most, np.max([self.gap(x) for x in others], axis=0))
    grid = functools.reduce(np.fmin, map(_last_bit, [whole, *others]))
    self.grid = sampler.per_array(np.nan_to_num(grid))
    self.noise = self.steps = 0 * self.scale
    self.jump, self.coarse = 0.0, False

    # An array whose true gradient is zero holds only the others' rounding.
    share = self.scale.sum() * sampler.counts / len(whole)
    self.floor = FLOAT32 * self.scale + 1e-6 * share

  def gap(self, x: np.ndarray) -> np.ndarray:
    return self.sampler.per_array(x - self.whole)

  def measure(
      self, once: np.ndarray, twice: np.ndarray, thrice: np.ndarray) -> None:
    """Measures the rounding error, from results with each example repeated.

    That leaves a mean as it was, except that thirds round differently.
    """
    scale, per_array = self.scale, self.sampler.per_array
    twice, thrice = twice - once, thrice - once
    size = max(self.gap(once).sum(), scale.sum())
    # A grid that is coarser than bfloat16's excuses no more than bfloat16's.
    self.steps = np.minimum(2 * self.grid, scale / 2**7)

    # A sum grows as n, and a penalty's share falls as 1 / n. Take that out.
    error = np.maximum(np.abs(twice), np.abs(thrice))
    left = np.minimum(abs(thrice - 2 * twice), abs(thrice - 4 / 3 * twice))
    error = np.where(left < error / 30, left, error)
    if min(per_array(x).sum() for x in (error, twice)) >= _MOST_PASSED * size:
      return  # Doubling is nearly exact, so this is no rounding. Dropout, say.

    # Where the true gradient is zero, Adam makes a full step of rounding.
    own = per_array(error) * scale.sum() / size
    only_rounding = own > scale * max(30 * own.sum() / scale.sum(), 1 / 30)
    typical = own[~only_rounding].sum() / scale.sum()
    self.noise = np.max(
        [self.noise, own, scale * typical, scale * only_rounding], axis=0)
    error[np.repeat(only_rounding, self.sampler.counts)] = 0
    self.jump = max(self.jump, error.max())
    self.coarse |= typical > FLOAT32 / 10

  def limit(self, margin: float) -> np.ndarray:
    # A small array may have a number or two that round the other way by chance.
    chance = np.minimum(self.jump / 2, self.scale / 8)
    return self.floor + self.steps + margin * (self.noise + chance)

  def passes(self, x: np.ndarray, slack: float = 1) -> bool:
    gap = self.gap(x)
    return bool((gap <= slack * self.limit(_PASS)).all() and
                gap.sum() <= _MOST_PASSED * self.scale.sum())

  def fails(self, x: np.ndarray) -> bool:
    """Whether the difference is far more than rounding.

    `measure` misses some errors of coarse arithmetic, and the few signs that
    Adam or Lion flips. There the difference must be gross, over all arrays.
    """
    gap, sizes = self.gap(x), self.sampler.counts * self.sampler.strides
    squares = self.sampler.per_array((x - self.whole)**2)
    is_dense = gap**2 >= squares * np.maximum(sizes / 8, 1.5 * (sizes > 1))
    if not self.coarse and (is_dense & (gap > self.limit(_FAIL))).any():
      return True
    return gap.sum() > max(_GROSS * self.scale.sum(), 3 * self.noise.sum())

  def is_random(self, x: np.ndarray, again: np.ndarray) -> bool:
    # A GPU may add in another order on each call, which is only rounding.
    harmless = 1e-2 * self.scale + 1e-3 * self.scale.sum()
    return bool((self.sampler.per_array(x - again) > harmless).any())

  def names(self, x: np.ndarray) -> str:
    """Names the arrays that differ, if others that could differ do not."""
    limit = self.limit(_PASS)
    differing = self.gap(x) > limit
    if not (differing.any() and (limit < self.scale / 10)[~differing].any()):
      return ''
    names = list(itertools.compress(self.sampler.sizes, differing))
    return (f'The difference shows in {len(names)} of the {len(differing)} '
            f'arrays: {_listed(names, 16)}. ')


def _last_bit(x: np.ndarray) -> np.ndarray:
  """Returns the value of each number's lowest set bit; NaN for a zero."""
  fraction, exponent = np.frexp(np.abs(x))
  bits = np.ldexp(fraction, 53).astype(np.int64)
  return np.where(x == 0, np.nan, np.ldexp(bits & -bits, exponent - 53))


def _total(x: np.ndarray) -> float:
  return float(np.abs(x).sum())


def _listed(items: Any, most: int = 8) -> str:
  texts = [f'{round(x, 5) + 0:.3g}' if isinstance(x, float) else str(x)
           for x in items]
  if len(texts) > most:
    texts = [*texts[:most - 2], '...', texts[-1]]
  return ', '.join(texts)


def _stages(count: int, micro_batch_size: int, k: int) -> list[tuple]:
  """Lists each comparison's cause, and its examples' positions."""
  size = micro_batch_size * k
  updates = min(count // size, 3)
  first = np.arange(updates * size)
  # In sorted data, neighbours have equal counts, which hide a mean of means.
  spread = np.linspace(0, count - 1, len(first)).round().astype(int)
  spread = spread.reshape(size, updates).T.ravel()
  # The data's own remainder, if it has one, is what the loop will meet.
  part = count % size or micro_batch_size * (k // 2)
  short = np.arange(size * min((count - part) // size, 2) + part)
  return [('first_update', first[:size]), ('first_update', spread[:size]),
          ('later_updates', first), ('later_updates', spread),
          ('remainder', short)]


def _judge_training(run: Callable, count: int, micro: int, k: int) -> Verdict:
  """Compares a whole loop with the large batch, on ever more of the data."""
  size, stages = micro * k, _stages(count, micro, k)
  a, b = np.split(np.arange(2 * size), 2)
  sampler = _Sampler(run(a))

  def large(*parts: np.ndarray) -> np.ndarray:
    result = run(np.concatenate(parts))
    return sampler.read(result, "Can't tell: at k = 1 the result")

  wholes = [sampler.first, *(large(x) for _, x in stages[1:]), large(b)]
  if all(np.array_equal(x, sampler.first) for x in wholes):
    return Verdict('unknown', _MOTIONLESS)

  worst, doubt = 0.0, None
  for (cause, positions), whole in zip(stages, wholes, strict=False):
    base = _Baseline(sampler, wholes, whole)
    accumulated = functools.partial(run, positions, micro, k)
    split = sampler.read(accumulated(), f'Fail: at k = {k} the result')
    difference = float(base.gap(split).sum() / base.scale.sum())
    worst = max(worst, difference)
    if base.passes(split):
      continue

    if (base.is_random(whole, large(positions)) or
        base.is_random(split, sampler.read(accumulated()))):
      return Verdict('random', _RANDOM, difference)
    # Over several updates, only copies of one example survive a shuffle.
    for examples, updates in (a[:micro], 1), (b[:micro], 1), (a[:1], 3):
      base.measure(*(
          sampler.read(run(np.resize(examples, updates * n * micro), n * micro))
          for n in (1, 2, 3)))

    seen = (f'after {len(positions)} examples, in updates of {size}, the '
            f"weights at k = {k} differ from the large batch's by "
            f'{difference:.2g} of what other data moves them. ')
    if base.fails(split):
      text = f'Fail: {seen}{base.names(split)}{_STAGES[cause]}'
      return Verdict(cause, text, difference)
    if doubt is None and not base.passes(split):
      doubt = Verdict('rounding', f"Can't tell: {seen}{_ROUNDING}", difference)

  if (uncleared := _never_cleared(large, a, b, wholes[0], wholes[-1])):
    return Verdict(*uncleared, worst)
  return doubt if doubt is not None else Verdict(None, (
      f'Pass: k = {k} makes no difference to the first update, to later ones '
      f'or to a last, short one ({worst:.0e} of what other data moves the '
      f'weights). {_TRAINING_CAVEAT}'), worst)


def _never_cleared(
    train: Callable, a: np.ndarray, b: np.ndarray, after_a: np.ndarray,
    after_b: np.ndarray,
) -> tuple[str, str] | None:
  """Looks for an update that repeats the one before, as happens at k = 1 too.

  Such a loop moves by 2A + B on the superbatches A, B. So swapping them changes
  as much as B in place of A does. Momentum gives a little less.
  """
  effect, ab, ba = after_a - after_b, train(a, b), train(b, a)
  if not _total(ab - after_a) > _total(effect) / 2 > 0:
    return None
  swap_error = _total(ab - ba - effect) / _total(effect)
  if swap_error > 0.05:
    return None

  # Curvature gives less too. Under SGD, the effect of the first superbatch is
  # 1 + m - c after two updates, and 1 + m + m**2 - 4 * c after three.
  two, three = train(a, a) - ba, train(a, a, a) - train(b, a, a)
  momentum = (4 * two - three) @ effect / (effect @ effect) - 4
  seen = "even at k = 1, the second update applies the first one's gradient "
  if min(swap_error, abs(1 - momentum)) < 5e-4:
    return 'later_updates', (
        f'Fail: {seen}again, in full. Clear the accumulator after each update, '
        'as zero_grad() does.')
  if swap_error < 3e-3:
    return 'unknown', (
        f"Can't tell: {seen}again, almost in full. Check again with no "
        'momentum and a constant rate, to see if the accumulator is cleared.')
  return None


class _Update:
  """One update's result, whole and split, and the search for their gap."""

  def __init__(
      self, run: Callable, groups: list[np.ndarray], alike: bool) -> None:
    self.run, self.groups, self.k = run, groups, len(groups)
    self.everything = np.concatenate(groups)
    self.sampler = sampler = _Sampler(run(self.everything))
    self.whole = whole = sampler.first
    if not whole.any():
      raise _NoComparison("Can't tell: the result has only zeros. " + _RETURN)
    self.split = sampler.read(run(*groups), f'Fail: at k = {self.k} the result')

    # Other batches of the same size. Padding alone may give NaNs; ignore those.
    self.others = others = [
        sampler.read(run(np.resize(x, len(self.everything))), fill=whole)
        for x in (groups[0], groups[-1], groups[0][:1])]
    distances = [sampler.distance(x, whole) for x in (self.split, *others)]
    # Unlike gradients, new weights are nearly the same for any examples.
    self.difference, self.like_weights = distances[0], max(distances[:3]) < 0.1

    # Equal examples give equal results, and so may a single clipped number.
    pinned = max(distances[1:]) < 1e-6 and len(whole) == 1
    self.base = _Baseline(sampler, [0 * whole] if alike or pinned else others,
                          whole, most=sampler.per_array(whole))

    # Without a limit on the norm, fewer examples would give a larger gradient.
    growth = max(sampler.norms[2:]) / sampler.norms[0]
    self.clipped = abs(growth - 1) < 4e-3 and not alike and (
        pinned or not self.like_weights)

  def call(self, *groups: np.ndarray) -> np.ndarray:
    return self.sampler.read(self.run(*groups))

  def judge(self, reference: Any) -> Verdict:
    base, split, difference = self.base, self.split, self.difference
    truth = self.whole
    if reference is not None:
      truth = self.sampler.read(reference, "Can't tell: the reference")
    elif not (base.scale.any() or difference):
      return Verdict('unknown', _MOTIONLESS, difference)

    changed = not base.passes(split)
    if changed and (base.is_random(self.whole, self.call(self.everything)) or
                    base.is_random(split, self.call(*self.groups))):
      return Verdict('random', _RANDOM, difference)
    if (changed or not base.passes(truth)) and base.scale.any():
      for group in self.groups[0], self.groups[-1]:
        base.measure(*(self.call(np.tile(group, n)) for n in (1, 2, 3)))
    if changed and (fault := self.fault()) is not None:
      return fault

    # A reference may be more precise in its forward pass too, hence the slack.
    if not base.passes(truth, slack=3):
      return self.against(truth)
    beyond = " beyond this loop's rounding" * changed
    also = _NO_REFERENCE if reference is None else 'It matches the reference.'
    return Verdict(None, (
        f'Pass: k = {self.k} makes no difference{beyond} ({difference:.0e} of '
        f'the result). {_CLIPPED * self.clipped}{also} {_CAVEAT}'), difference)

  def fault(self) -> Verdict | None:
    """Explains a difference, or returns None if it is rounding."""
    base, split, difference = self.base, self.split, self.difference
    differing = base.gap(split) > base.limit(_PASS)
    arrays = differing if differing.any() else ~differing
    fit = _Fit(self, arrays)
    gap, scale, rounding = (x[arrays].sum() for x in (
        base.gap(split), base.scale, base.limit(_PASS)))
    grid = base.grid[arrays].sum() * fit.is_sure

    # Adam's first step gives all numbers one size, and rounding flips signs.
    sizes = np.abs(self.whole[self.whole != 0])
    one_size = np.sum(sizes > 0.995 * sizes.max()) > 2 + len(sizes) / 20
    # bfloat16 has 128 mantissas, and its long sums can be off by any amount.
    has_128 = 32 < len(np.unique(np.frexp(sizes)[0])) <= 128 < sizes.size / 2
    is_narrow = base.coarse or (has_128 and not one_size)
    base.coarse |= one_size and not self.like_weights

    # Rounding is noise, which a fit to many numbers would not explain. But it
    # does explain a divisor that was rounded to bfloat16, by less than 1%.
    misfit = max(fit.right_misfit, fit.used_misfit)
    explained = fit.is_sure and gap > max(4 * misfit, scale / 100)
    seen = f'k = {self.k} changes the result by {difference:.2g} of its size. '
    tolerance = min(rounding + grid, gap / 4, scale / 10)
    fits = misfit <= tolerance and (fit.is_sure or not self.like_weights)
    if not (explained or base.fails(split) and (fits or not is_narrow)):
      text = f"Can't tell: {seen}{_ROUNDING} {_RETURN}"
      return None if base.passes(split) else Verdict(
          'rounding', text, difference)

    seen = f'Fail: {seen}{base.names(split)}'
    if fits:
      return Verdict('weighting', seen + _weighting(fit.right, fit.used),
                     difference, fit.right.tolist(), fit.used.tolist())

    # These would spoil the fit just as coupled examples do.
    distorted = (self.like_weights or (self.clipped and not fit.is_sure) or
                 one_size or grid > max(fit.right_misfit, scale / 100))
    if not distorted and fit.is_coupled(tolerance):
      return Verdict('coupled', seen + _COUPLED, difference)
    return Verdict('unknown', seen + _NO_WEIGHTING, difference)

  def against(self, truth: np.ndarray) -> Verdict:
    """Reports a difference from the reference that is the same at every k."""
    distance = self.sampler.distance
    difference = distance(self.split, truth)
    seen = f'the result differs from the reference by {difference:.2g}. '
    if not self.base.fails(truth):
      return Verdict('rounding', f"Can't tell: {seen}{_ROUNDING}", difference)

    factor = self.split @ truth / (truth @ truth or math.inf)
    if factor and distance(factor * truth, self.split) < difference / 10:
      seen = f'the result is {factor:.3g} times the reference. '
    seen += self.base.names(truth)
    return Verdict('unknown', f'Fail: {seen}{_AT_ANY_K}', difference)


class _Fit:
  """The weights that make up the whole batch's gradient, and the loop's.

  Each should be a weighted sum of the micro-batches' own gradients, `pieces`.
  A least-squares fit finds both sets of weights. With few numbers, any sum
  would fit, and `is_sure` is false.
  """

  def __init__(self, update: _Update, arrays: np.ndarray) -> None:
    groups, k, sampler = update.groups, update.k, update.sampler
    sample = np.flatnonzero(np.repeat(arrays, sampler.counts))
    if len(sample) > (most := max(2**20 // k**2, 8 * k)):
      sample = np.random.default_rng(0).choice(sample, most)
    self.update, self.sample = update, sample
    self.count = (sampler.counts * sampler.strides)[arrays].sum()

    self.pieces = pieces = np.stack([self.call(x) for x in groups], axis=1)
    whole, split = update.whole[sample], update.split[sample]
    self.whole, right, used = whole, [(pieces, whole)], [(pieces, split)]

    # Returned weights are all nearly equal, so the rank is that of the gaps.
    real = pieces[:, pieces.any(axis=0)]
    gaps = real[:, 1:] - real[:, :1]
    rank = gaps.size and np.linalg.matrix_rank(gaps, 1e-4 * np.abs(gaps).max())
    self.is_sure = rank == gaps.shape[1] < pieces.any(axis=1).sum() - 2
    if not self.is_sure:  # Add equations.
      right += self.repeating()
      # The loop's weights go with the places, so change who stands where.
      for order in np.arange(k), np.arange(k)[::-1]:
        for turn in (np.roll(order, i) for i in range(k)):
          used.append((pieces[:, turn], self.call(*(groups[i] for i in turn))))

    self.right, self.right_misfit = self.solve(right)
    self.used, misfit = self.solve(used)
    # A result that is k times too large rounds k times as much.
    self.used_misfit = misfit / max(1, _total(split) / (_total(whole) or 1))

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

  def is_coupled(self, tolerance: float) -> bool:
    """Whether an example's share depends on the batch around it."""
    misfit = self.right_misfit
    if self.is_sure:
      # A repeated micro-batch brings in any term that ignores the examples.
      basis = np.column_stack([self.pieces, self.update.others[0][self.sample]])
      _, misfit = self.solve([(basis, self.whole)])

    # The loss is to blame if the loop gives a weighted sum, or order matters.
    rolled = self.call(np.roll(self.update.everything, 1)) - self.whole
    return misfit > tolerance and (
        self.used_misfit < min(tolerance, misfit / 4) or
        np.abs(rolled).mean() * self.count > max(tolerance, misfit / 4))


def _weighting(right: np.ndarray, used: np.ndarray) -> str:
  """Shows both sets of weights, and says what to change."""
  should, does, counted = right.sum(), used.sum(), right > 1e-2 * right.max()
  is_sum = np.allclose(right[counted], 1, atol=0.05)

  if (np.abs(used[counted]) < 1e-2 * np.abs(used).max()).any():
    advice = 'Some are lost. See if the accumulator is cleared too early.'
  elif should > 1.02 and not is_sum:
    advice = ('Those add up to more than 1, as if the gradients were clipped. '
              'Check again without clipping, which can hide a mean of means.')
  elif should < 0.9:
    advice = ('Those add up to less than 1, so even at k = 1 something is '
              'divided twice. The loss may be a mean where a sum is due.')
  elif np.allclose(used[counted], 1, atol=0.02) and not is_sum:
    advice = 'Divide the sum by the count.'
  elif abs(does / should - 1) > 0.02:
    advice = (f'In all, yours are {does / should:.3g} times those. Look for a '
              'sum where a mean is due, or a factor that depends on k.')
  else:
    advice = 'Sum the loss, sum the count, and divide once: no mean of means.'

  equal = np.allclose(right, right[0], rtol=5e-3)
  due = f'{_listed(right[:1])} each' if equal else _listed(right)
  return (f'Your loop weights the {len(used)} micro-batches {_listed(used)}. '
          f'The whole batch weights them {due}. {advice}')


_CAVEAT = (
    'Equal counts hide a mean of means, and clipping and Adam hide a wrong '
    'scale, so check with unequal counts and plain SGD.')
_TRAINING_CAVEAT = (
    "A few updates can't show that a long schedule counts micro-steps: check "
    'with one that is ten updates long. A missing zero_grad() shows only with '
    f'plain SGD, a small rate and no shuffle. {_CAVEAT}')
_NO_REFERENCE = 'An error that is the same at every k needs reference=.'
_RETURN = 'Return the gradient, or after minus before at a rate such as 1.'
_AT_ANY_K = (
    'It is the same at any k. Compare the losses, the masks, the divisors, and '
    'any learning rate or sign.')
_CLIPPED = (
    'But fewer examples give a result of the same norm, so it seems to be '
    'clipped. That hides a gradient that is k times too large. ')
_ROUNDING = (
    "This loop's rounding could explain that. Check again in float32, at the "
    'highest matmul precision, with plain SGD.')
_RANDOM = (
    "Can't tell: two calls with the same input differ. Turn dropout off, as "
    'model.eval() does, seed any shuffle, and start each call with new '
    'weights, a new optimizer and an empty accumulator.')
_MOTIONLESS = (
    "Can't tell: the result is the same for any examples. See if the weights "
    'are never updated, their moves are lost in rounding, the first weights '
    'are returned, or the loop ignores the data it is given.')
_NO_WEIGHTING = (
    'No weighting of the micro-batches explains it. If the result is not a '
    'gradient, return after minus before from plain SGD, or use '
    'check_training. If it is, look for something done per micro-step that '
    'belongs to the update: a penalty, weight decay or clipping.')
_COUPLED = (
    "The whole batch's gradient is no weighted sum of its micro-batches'. "
    'Possible causes: a loss that compares examples, such as a contrastive '
    "one; a batch's statistics, as in BatchNorm; clipping each micro-batch; or "
    'dropout, which does no harm (check again after model.eval()).')
_STAGES = {
    'first_update': (
        'That is the first update. Possible causes: a mean of means or a wrong '
        'divisor; clipping or a schedule that acts per micro-step; BatchNorm; '
        'dropout. `check` tells more.'),
    'later_updates': (
        'The first update did not fail. Possible causes: a wrong weighting '
        'that rounding, Adam, clipping or a warm-up hid at first; an '
        'accumulator that is never cleared; a schedule or average that counts '
        'micro-steps; or a shuffle that depends on the batch size.'),
    'remainder': (
        'The full updates did not fail, and the last is short. Possible '
        'causes: it is dropped; it is divided by k; or a short micro-batch in '
        'it counts as a full one.')}
