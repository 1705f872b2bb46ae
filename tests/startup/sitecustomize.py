"""Run by each Python that a test starts. The suite starts some thousand, and most of their time goes on imports."""

import atexit
import gc

# Looking for garbage among a framework's modules, as they load and again at exit, is a third of that time.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
