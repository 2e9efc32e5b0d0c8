"""Settings for the whole test run."""

import gc

gc.set_threshold(50_000)  # as the command does: graphs are many small objects, and collecting them is slow
