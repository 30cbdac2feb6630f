"""Pictures of one update: its gradients and its memory."""

from gradaccum.measure._plots import breakdown as breakdown
from gradaccum.measure._plots import memory_over_time as memory_over_time
from gradaccum.measure._plots import panels as panels
from gradaccum.measure._plots import Rows as Rows
from gradaccum.measure._plots import STYLES as STYLES
from gradaccum.measure._plots import update as update
