"""Makes a test's processes start and end sooner. With a framework loaded, both go largely on collecting garbage."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
