"""What a check returns, and the wording that the checks share."""

from collections.abc import Iterable
import dataclasses
import textwrap
from typing import Literal

Cause = Literal[
  'weighting',
  'coupled',
  'first_update',
  'later_updates',
  'remainder',
  'rounding',
  'random',
  'unknown',
]

ROUNDING = (
  'Rounding could explain that. Run it again in float32 or float64, '
  'at the highest matmul precision.'
)
RANDOM = (
  "Can't tell: two calls with the same input differ. Turn dropout off, "
  'as model.eval() does, seed any shuffle, and start each call with '
  'new weights, a new optimizer and an empty accumulator.'
)
MOTIONLESS = (
  "Can't tell: the result was the same for all the examples that were tried. "
  'See if the weights are never updated, their moves are lost in rounding, '
  'the first weights are returned, or the loop ignores the data it is given.'
)


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
  """A check's answer. `bool(verdict)` is True only if the check passed.

  Attributes:
    cause: why the check did not pass. None for a pass.
    text: what the verdict prints as. It starts with "Pass", "Fail" or
      "Can't tell".
    difference: the difference that the text gives, as a fraction.
    right: for `weighting`, the weight of each micro-batch in the whole batch.
    used: for `weighting`, the weight that the loop gives to each.
  """

  cause: Cause | None
  text: str
  difference: float | None = None
  right: list[float] | None = None
  used: list[float] | None = None

  def __bool__(self) -> bool:
    return self.cause is None

  def __repr__(self) -> str:
    return textwrap.fill(self.text, 80, break_on_hyphens=False)


class NoComparison(Exception):
  """A result is empty, not finite, or of the wrong shape."""


def sentences(*parts: str) -> str:
  """Joins the parts that are not empty."""
  return ' '.join(part for part in parts if part)


def percent(fraction: float) -> str:
  if 0.1 <= fraction < 10_000:
    return f'{fraction:,.0%}'
  return f'{100 * fraction:.2g}%'


def listed(items: Iterable[str | float], most: int = 8) -> str:
  """Lists names or numbers, and leaves out the middle of a long list."""
  texts = []
  for item in items:
    if isinstance(item, float):
      rounded = round(item, 5) + 0.0  # Adding 0 turns -0 into 0.
      texts.append(f'{rounded:.3g}')
    else:
      texts.append(str(item))

  if len(texts) > most:
    texts = [*texts[: most - 2], '...', texts[-1]]
  return ', '.join(texts)
