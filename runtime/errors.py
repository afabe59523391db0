"""Errors that say what failed, why, and what to do."""

from pathlib import Path


class AitDiffusionError(Exception):
    """The base of every error that this package raises on purpose."""

    def __init__(self, what: str, *, cause: str = "", fix: str = "", log: Path | None = None) -> None:
        super().__init__(what)
        self.what, self.cause, self.fix, self.log = what, cause, fix, log

    def __str__(self) -> str:
        details = {"cause:": self.cause, "fix:": self.fix, "log:": self.log}
        return "\n".join([self.what, *(f"{label:<7}{text}" for label, text in details.items() if text)])


class RequestError(AitDiffusionError, ValueError):
    """The caller asked for something invalid, or outside what the bundle was built for."""


class MissingPackageError(RequestError):
    """The request needs an optional package."""


class UnsupportedError(RequestError, AttributeError):
    """A diffusers pipeline has this attribute, argument or setting, and a compiled one cannot."""


class CheckpointError(AitDiffusionError):
    """A model cannot be found, read or supported."""


class BuildError(AitDiffusionError):
    """A bundle could not be built."""


class CodegenError(BuildError):
    """Generated code did not compile, crashed or gave wrong results. Other kernels may work."""


class BundleError(AitDiffusionError):
    """A bundle is missing, damaged or built for another host."""


class ModuleError(AitDiffusionError):
    """A compiled module was given inputs that it cannot take, failed, or returned non-finite numbers."""


class DeviceError(AitDiffusionError):
    """The device cannot be used. After a CUDA fault, only a new process can use it again."""


class DeviceMemoryError(AitDiffusionError):
    """The device ran out of memory. It stays usable, and a smaller batch may fit."""
