"""Tests an accumulation loop against the large batch, with NumPy alone.

There is one judge: `compare` says whether two results differ by more than
rounding, and `explain` says why. `update` and `training` run the experiments.
"""
