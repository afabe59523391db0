"""Stable Diffusion compiled to native modules."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ait_diffusion.runtime.pipeline import Pipeline, run_pipeline

__all__ = ["Pipeline", "run_pipeline"]
__version__ = "0.1.0"

# An idle OpenMP thread spins 300,000 times before it sleeps. On cores that two processes share, each then
# waits out the other's spinning at every parallel loop. This is read once, when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and a mistyped option should not cost.
    if name in __all__:
        from ait_diffusion.runtime import pipeline

        return getattr(pipeline, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
