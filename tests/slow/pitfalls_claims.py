"""What notebook_test.py checks of pitfalls.ipynb."""

# Every cell runs, but with these replacements, on less.
SHORTER = {}

# A pattern for the cells that the test of wrong answers leaves out, for time.
SLOW = r'\bcnn\b|(?<!\.)\brun\(|Draw the scan|_errors\b'

# What the prose says of the results. It runs as a last cell.
CONCLUSIONS = """pass"""

# For each exercise: a part of its answer, and what a learner might write there.
WRONG_ANSWERS = []
