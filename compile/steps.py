"""The steps of a build that run in child processes, and the way on from each if our kernels fail in it."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ait_diffusion.compile.checkpoint import Checkpoint
from ait_diffusion.compile.component_build import build_component
from ait_diffusion.compile.components import Component, components_of
from ait_diffusion.compile.picture import check_picture_in_turn, store_picture
from ait_diffusion.compile.progress import Progress
from ait_diffusion.compile.target import Target
from ait_diffusion.compile.worker import Workers
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.errors import (
    AitDiffusionError,
    BundleError,
    CodegenError,
    DeviceError,
    ModuleError,
)
from ait_diffusion.runtime.manifest import Manifest, ModuleSpec

Modules = dict[str, ModuleSpec]
# What a bad kernel can cause. A fault can leave CUDA unusable, so each new attempt has a new process.
KERNEL_FAILURES = (CodegenError, ModuleError, DeviceError, BundleError)
PICTURE = "picture"


@dataclass(frozen=True)
class Steps:
    checkpoint: Checkpoint
    target: Target
    folder: Path  # The bundle in the making.
    at_once: int
    workers: Workers
    progress: Progress

    def run(self, describe: Callable[[Modules], Manifest]) -> Manifest:
        """Build the modules and prove a picture. `describe` makes the manifest of what is in the folder."""
        modules = self._for_each(self._build, components_of(self.checkpoint, self.target))
        manifest = describe(modules)
        if not self.target.has_device:
            references = self._call(PICTURE, PICTURE, store_picture, self.checkpoint, self._bundle(manifest))
            self.progress.finish(PICTURE, [])
            return describe(modules).model_copy(update={"picture_references": references})
        try:
            return self._prove(manifest, PICTURE)
        except KERNEL_FAILURES as error:
            if not any(spec.uses_triton for spec in modules.values()):
                raise
            failure: AitDiffusionError = error
        if manifest.pdl:
            self.progress.warn("trying again without early launch (PDL)", failure)
            try:
                return self._prove(manifest.model_copy(update={"pdl": False}), f"{PICTURE}-no-pdl")
            except KERNEL_FAILURES as error:
                failure = error
        self.progress.warn("building again with the libraries' kernels", failure)
        return self._prove(describe(self._without_our_kernels(modules, failure)), f"{PICTURE}-library")

    def _for_each(self, build: Callable[[Component], Modules], components: list[Component]) -> Modules:
        with ThreadPoolExecutor(self.at_once) as pool:
            try:
                futures = [pool.submit(build, component) for component in components]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self.workers.stop()
                raise
        return {name: spec for future in reversed(futures) for name, spec in future.result().items()}

    def _build(self, component: Component) -> Modules:
        try:
            return self._attempt(component, component.name)
        except KERNEL_FAILURES as error:
            if not self.target.uses_triton or self.workers.stopped:
                raise
            self.progress.warn(f"building {component.title} again with the libraries' kernels", error)
            return self._build_with_library_kernels(component, error)

    def _build_with_library_kernels(self, component: Component, failure: AitDiffusionError) -> Modules:
        plain = type(component)(self.checkpoint, replace(self.target, library_kernels=True))
        modules = self._attempt(plain, f"{component.name}-library")
        for spec in modules.values():
            spec.fallbacks.append(" ".join(f"our kernels failed: {failure.what}".split()))
        return modules

    def _without_our_kernels(self, modules: Modules, failure: AitDiffusionError) -> Modules:
        """A wrong picture does not tell which module is at fault, so none keeps them."""
        components = [
            component
            for component in components_of(self.checkpoint, self.target)
            if any(modules[name].uses_triton for name in component.modules)
        ]
        for component in components:
            for name in component.modules:
                (self.folder / modules[name].library).unlink()
        return modules | self._for_each(lambda c: self._build_with_library_kernels(c, failure), components)

    def _attempt(self, component: Component, log: str) -> Modules:
        """In a folder of its own, so that a failure leaves nothing in the bundle."""
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch:
            modules: Modules = self._call(component.title, log, build_component, component, Path(scratch))
            for file in Path(scratch).iterdir():
                file.replace(self.folder / file.name)
        for name, spec in modules.items():
            for fallback in spec.fallbacks:
                self.progress.say(f"warning: {name} is not wholly tuned: {fallback}")
        self.progress.finish(component.title, modules[component.name].verified)
        return modules

    def _prove(self, manifest: Manifest, log: str) -> Manifest:
        bundle = self._bundle(manifest)
        results = self._call(PICTURE, log, check_picture_in_turn, self.checkpoint, bundle, self.target.device)
        self.progress.finish(PICTURE, results)
        return manifest.model_copy(update={"picture": results})

    def _bundle(self, manifest: Manifest) -> Bundle:
        return Bundle(self.folder, manifest)

    def _call(self, title: str, log: str, function: Callable[..., Any], *args: Any) -> Any:
        return self.workers.call(title, log, function, *args, report=self.progress.line(title))
