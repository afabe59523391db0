"""The work of a UNet step and a VAE decode, before and after the rewrites. It needs no GPU and no bundle."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.graph.signatures import unique_ops
from ait_diffusion.compile.settings import Settings, make_target


@dataclass
class OpCount:
    module: str
    stage: str
    ops: int
    gflop: float
    fp16_mb: float  # Each op's arguments and result, once each.


def count_ops(checkpoint: Checkpoint) -> Iterator[OpCount]:
    target = make_target(Settings(checkpoint.source, device="cpu"), checkpoint)
    components = family_of(checkpoint).components(target)
    to_fp16 = torch.float16.itemsize / target.dtype.itemsize
    for component in (components["unet"], components["vae"]):
        name, dims = component.name, component.native_dims()
        stages = {
            "before": (component.lifted(), dims | {"images": 2}),  # It runs everything for both CFG rows.
            "after": (component.programs()[name], dims),
        }
        for stage, (program, stage_dims) in stages.items():
            signatures = unique_ops(program, component.interface(name, program), stage_dims)
            calls = [signature for signature in signatures for _ in signature.nodes]
            flop, size = sum(call.flop() for call in calls), sum(call.bytes() for call in calls)
            yield OpCount(name, stage, len(calls), flop / 1e9, size * to_fp16 / 1e6)
