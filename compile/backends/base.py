"""The interface of a back end, which each one's `backend` module implements."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

from ait_diffusion.compile.graph.program import Program
from ait_diffusion.compile.orchestration.progress import Report
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.manifest import Interface


@dataclass(frozen=True)
class CompileTask:
    """One module to compile."""

    name: str
    program: Program
    interface: Interface
    dims: dict[str, int]  # The shape to tune for.
    target: Target
    scratch: Path  # An empty folder, removed after the build.
    report: Report


@dataclass(frozen=True)
class Compiled:
    kernels: dict[str, int] = field(default_factory=dict)  # How many ops each kind of kernel computes.
    fallbacks: list[str] = field(default_factory=list)  # What kept ops from being tuned.


class Backend(Protocol):
    def versions(self, target: Target) -> dict[str, str]:
        """Of the tools whose change needs a rebuild. This must not run a compiler."""

    def source_digest(self, target: Target) -> str:
        """Of the code that, beside the Program, determines a module."""

    def cpu_features(self, target: Target) -> list[str]:
        """The instruction sets that built modules need in a host."""

    def legalize(self, program: Program, target: Target) -> Program:
        """Rewrite what the back end cannot take as it is, or raise a BuildError that lists it."""

    def compile_module(self, task: CompileTask, library: Path) -> Compiled:
        """Write `library`."""


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.{name}.backend"))
