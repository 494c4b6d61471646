"""scripts/test has every Python process run this first, to spend less time on collecting garbage.

Importing torch and fastai creates hundreds of thousands of objects that live as long as the process. By
default the collector searches them again and again during the import, and once more at the exit.
"""

import atexit
import gc
import os

gc.set_threshold(50_000)
if "RANK" not in os.environ:  # a rank must free its connections to the others in the usual order
    atexit.register(gc.freeze)
