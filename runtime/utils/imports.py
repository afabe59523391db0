"""diffusers and transformers import their classes at first use, and that is not safe from two threads."""

import threading

# Held wherever the runtime may be the first to import either library or to use one of their classes.
lazy_imports = threading.RLock()
