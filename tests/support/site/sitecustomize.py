"""Makes a test's processes start and end sooner. With a framework loaded, both go largely on collecting garbage."""

import atexit
import gc
import sys

gc.set_threshold(100_000)
# Triton lists the objects that were not freed, in the output that tests read.
atexit.register(lambda: "triton" in sys.modules or gc.freeze())
