"""Released names that the example no longer uses, built on today's code."""
