"""The steps of a build that run in child processes, and the fallbacks if our kernels fail."""

import copy
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ait_diffusion.compile.bundle.contents import seal_files
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.orchestration.component_build import build_component
from ait_diffusion.compile.orchestration.progress import Progress
from ait_diffusion.compile.orchestration.worker import Workers
from ait_diffusion.compile.target import Target
from ait_diffusion.compile.verify.end_to_end import check_end_to_end_exclusively, store_reference_images
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Manifest, ModuleSpec
from ait_diffusion.runtime.errors import (
    AitDiffusionError,
    BundleError,
    CodegenError,
    DeviceError,
    ModuleError,
)

Modules = dict[str, ModuleSpec]
# What a bad kernel can cause. A fault can leave CUDA unusable, so each new attempt has a new process.
KERNEL_FAILURES = (CodegenError, ModuleError, DeviceError, BundleError)
END_TO_END = "picture"  # That step's name in messages, and its log's.


def _module_names(component: Component) -> set[str]:
    return {name for variant in component.variants() for name in variant.modules}


@dataclass(frozen=True)
class Steps:
    checkpoint: Checkpoint
    target: Target
    components: list[Component]
    folder: Path  # The bundle in the making.
    at_once: int
    workers: Workers
    progress: Progress

    def run(self, describe: Callable[[Modules], Manifest]) -> Manifest:
        """Build the modules and check them end to end. `describe` makes the folder's manifest."""
        modules = self._for_each(self._build, self.components)
        manifest = describe(modules)
        if not self.target.device_present:
            references = self._call(
                END_TO_END, END_TO_END, store_reference_images, self.checkpoint, self._bundle(manifest)
            )
            self.progress.finish(END_TO_END, [])
            files = manifest.files | seal_files(self.folder, [reference.file for reference in references])
            return manifest.model_copy(update={"end_to_end_references": references, "files": files})
        try:
            return self._check_end_to_end(manifest, END_TO_END)
        except KERNEL_FAILURES as error:
            if not any(spec.uses_triton for spec in modules.values()):
                raise
            failure: AitDiffusionError = error
        if manifest.pdl:
            self.progress.warn("trying again without PDL", failure)
            try:
                return self._check_end_to_end(
                    manifest.model_copy(update={"pdl": False}), f"{END_TO_END}-no-pdl"
                )
            except KERNEL_FAILURES as error:
                failure = error
        self.progress.warn("building again with the libraries' kernels", failure)
        return self._check_end_to_end(
            describe(self._without_our_kernels(modules, failure)), f"{END_TO_END}-library"
        )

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
        plain = copy.copy(component)
        plain.target = replace(component.target, library_kernels=True)
        modules = self._attempt(plain, f"{component.name}-library")
        for spec in modules.values():
            spec.fallbacks.append(" ".join(f"our kernels failed: {failure.what}".split()))
        return modules

    def _without_our_kernels(self, modules: Modules, failure: AitDiffusionError) -> Modules:
        """A wrong image does not tell which module is at fault, so none keeps them."""
        components = [
            component
            for component in self.components
            if any(modules[name].uses_triton for name in _module_names(component))
        ]
        for component in components:
            for name in _module_names(component):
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

    def _check_end_to_end(self, manifest: Manifest, log: str) -> Manifest:
        bundle = self._bundle(manifest)
        results = self._call(
            END_TO_END, log, check_end_to_end_exclusively, self.checkpoint, bundle, self.target.device
        )
        self.progress.finish(END_TO_END, results)
        return manifest.model_copy(update={"end_to_end": results})

    def _bundle(self, manifest: Manifest) -> Bundle:
        return Bundle(self.folder, manifest)

    def _call(self, title: str, log: str, function: Callable[..., Any], *args: Any) -> Any:
        return self.workers.call(title, log, function, *args, report=self.progress.line(title))
