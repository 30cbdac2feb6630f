"""Tests an accumulation loop against the large batch, with NumPy alone.

Start reading at `update` (for `check`) or `training` (for `check_training`).
They rest on these:

  trees: reads the data and the results of any framework.
  sampling: turns each result into one vector.
  rounding: says whether two vectors differ by more than rounding.
  diagnosis: looks for the cause of a difference in one update.
  weighting: finds the weight that a loop gives to each micro-batch.
  verdict: what a check returns.
"""
