"""`gradaccum.plots`, which is now two modules."""

from gradaccum.measure.plots import *
from gradaccum.run.plots import *
