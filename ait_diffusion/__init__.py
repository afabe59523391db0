"""Stable Diffusion compiled to native modules."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ait_diffusion.runtime.pipeline import Pipeline, run_pipeline

__all__ = ["Pipeline", "run_pipeline"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and a mistyped option should not cost.
    if name in __all__:
        from ait_diffusion.runtime import pipeline

        return getattr(pipeline, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
