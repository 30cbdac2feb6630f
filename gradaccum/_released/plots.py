"""`gradaccum.plots`, which is now two modules."""

from gradaccum.measure.plots import *
from gradaccum.run.plots import curves as curves
from gradaccum.run.plots import save_run as save_run
from gradaccum.run.plots import sweeps as sweeps
