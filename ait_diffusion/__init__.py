"""Stable Diffusion compiled to native modules."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ait_diffusion.api import compile_pipeline
    from ait_diffusion.runtime.pipeline import Pipeline, run_pipeline

__all__ = ["Pipeline", "compile_pipeline", "run_pipeline"]
__version__ = "0.1.0"

# An idle OpenMP thread spins 300,000 times before it sleeps. On cores that two processes share, each then
# waits out the other's spinning at every parallel loop. This is read once, when torch is first imported.
_is_spinning_chosen = bool({"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys())
OPENMP_SPINS_LONG = not _is_spinning_chosen and "torch" in sys.modules  # Too late: see `SpinLimiter`.
if not _is_spinning_chosen:
    os.environ["GOMP_SPINCOUNT"] = "1000"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and a mistyped option should not cost.
    if name in __all__:
        module = "api" if name == "compile_pipeline" else "runtime.pipeline"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
