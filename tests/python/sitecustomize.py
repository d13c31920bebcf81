"""Run by each interpreter that has this folder on its PYTHONPATH: pytest's under make, and the tests' own."""

import gc

# At the default threshold, collections took a sixth of the time, mostly during imports.
gc.set_threshold(100_000)
