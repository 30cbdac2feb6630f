"""Gradient accumulation in Flax. Start with `gradaccum.accumulation`."""
