"""Looking inside an update, for any model: gradients, memory and pictures."""

from gradaccum import _moved

__getattr__ = _moved.forward(__name__)
