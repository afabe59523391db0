"""The check of a bundle that was built without its GPU, against the reference outputs stored in it."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle.manifest import Verification
from ait_diffusion.runtime.errors import BundleError
from ait_diffusion.runtime.verify.end_to_end import EndToEndCase
from ait_diffusion.runtime.verify.modules import load_reference, run_in_order, worst_error

if TYPE_CHECKING:
    from ait_diffusion.runtime.engine import Engine


def check_references(pipe: "Engine") -> None:
    """Refuse an unverified bundle that computes wrongly. A pass is remembered for this model of device."""
    bundle, where = pipe.bundle, pipe.executor.torch_device
    if bundle.manifest.verified:
        return
    model = torch.cuda.get_device_name(where) if where.type == "cuda" else where.type
    key = hashlib.sha256((bundle.manifest.model_dump_json() + model).encode()).hexdigest()
    passed = paths.cache() / "verified" / key
    with suppress(OSError):
        if passed.exists():
            return
    for name, result in _results(pipe):
        if not result.passed:
            pipe.close()
            raise BundleError(
                f"{name} in {bundle.path} does not match its reference outputs at {result.where}",
                cause=f"its relative error on this {model} is {result.error:.2e}, above {result.bound:.2e}",
                fix=f"build it here: {bundle.build_command()}",
            )
    with suppress(OSError):  # A host with a read-only home checks at every load.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _results(pipe: "Engine") -> Iterator[tuple[str, Verification]]:
    """Modules come first, since they tell where a fault is."""
    bundle = pipe.bundle
    for name, spec in bundle.manifest.modules.items():
        for reference in spec.references:
            bundle.check_hashes([reference.file])
            inputs, expected = load_reference(bundle.path / reference.file)
            with pipe.executor.use():
                modules = [pipe.modules[each] for each in reference.modules]
                error = worst_error(run_in_order(pipe.executor, modules, inputs), expected)
            yield name, Verification(dims=reference.dims, error=error, bound=reference.bound)
    for stored in bundle.manifest.end_to_end_references:
        bundle.check_hashes([stored.file])
        yield "the picture", EndToEndCase.load(bundle.path, stored).run(pipe)
