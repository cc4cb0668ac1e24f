"""Makes a job's processes start faster. Importing a framework spends a sixth of its time in garbage collection."""

import gc

gc.set_threshold(100_000)
