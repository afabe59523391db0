"""The stand-in computes nothing, so whatever judges numbers is told that they are right. The rest is real."""

import os
import zlib

import diffusers
import torch

from ait_diffusion.compile.autotune import tuner
from ait_diffusion.compile.internals import triton_lowering
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.verify import modules


def trust_results():
    download = Device.download

    def all_finite(device, *tensors):
        return [x.fill_(True) if x.dtype == torch.bool else x for x in download(device, *tensors)]

    Device.download = all_finite
    modules.relative_error = lambda *_: 0.0
    diffusers.DPMSolverMultistepScheduler.index_for_timestep = lambda *_: 0  # It searches on the device.
    torch.backends.cuda.enable_cudnn_sdp(False)  # The stand-in lacks cuDNN's graph interface.


def pick(signature, options):
    """One of ours where there is one, varying by site so that a model covers the kernels' forms."""
    ours = [option for option in options if option.kind == "triton"] or options[:1]
    small = [option for option in ours if option.kind != "triton" or option.num_warps == 4] or ours
    return small[zlib.crc32(str(signature).encode()) % len(small)]


def in_a_build_worker():
    trust_results()
    tuner.compile_all = lambda *_: None
    tuner._choose = lambda signature, batch, smallest, options, *_: pick(signature, options)
    if os.environ.get("STAND_IN_FAULT") == "crash":
        triton_lowering._lower = lambda *_: os.abort()
