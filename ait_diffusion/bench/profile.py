"""Where a bundle's time goes, kernel by kernel, beside the least that each op could take."""

import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ait_diffusion.bench.cases import BenchCase
from ait_diffusion.bench.measure import Work, median_ms
from ait_diffusion.bench.runners import BundleRunner
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.graph.ops import linear
from ait_diffusion.compile.graph.signatures import OpSignature, unique_ops
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.bundle import Bundle

CALLS = 5


@dataclass
class Line:
    module: str
    kernel: str
    launches: float
    time_us: float
    floor_us: float | None  # None for a library's kernel, whose op cannot be told from its name.


def measure_ceilings(device: torch.device) -> tuple[float, float]:
    """FLOP and bytes per second, from a large GEMM and a large copy."""
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (2048, torch.float32)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    source, copy = torch.randn(2, 1 << 27, device=device)
    gemm_ms, copy_ms = (
        median_ms(work, device, 5, 3) for work in (lambda: linear(a, b), lambda: copy.copy_(source))
    )
    return 2 * side**3 / gemm_ms * 1e3, 2 * source.nbytes / copy_ms * 1e3


def _gpu_times(work: Work) -> tuple[Counter[str], dict[str, float]]:
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(CALLS):
            work()
        torch.cuda.synchronize()
    launches: Counter[str] = Counter()
    times: dict[str, float] = {}
    previous_end = 0.0
    events = [event for event in trace.events() if event.device_type.name == "CUDA"]
    for event in sorted(events, key=lambda event: event.time_range.end):
        # With PDL, a kernel is charged only from the end of the one that it waited for.
        start, end = max(event.time_range.start, previous_end), event.time_range.end
        ours = re.fullmatch(r"aitd_\w+?__(\w+)_\d+", event.name)
        name, previous_end = ours[1] if ours else event.name[:70], end
        launches[name] += 1
        times[name] = times.get(name, 0) + (end - start) / CALLS
    return launches, times


def _cpu_times(work: Work) -> tuple[Counter[str], dict[str, float]]:
    """The profiler sees the libraries' operators, but not the loops that Inductor generates between them."""
    work()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        for _ in range(CALLS):
            with record_function("Inductor's kernels, and the host"):
                work()
    operators = trace.key_averages()
    launches = Counter({operator.key: operator.count for operator in operators})
    return launches, {operator.key: operator.self_cpu_time_total / CALLS for operator in operators}


def profile_bundle(bundle: Bundle, checkpoint: Checkpoint, device: torch.device) -> list[Line]:
    """A step and a decode at the native size, slowest kernel first."""
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(device)
    flop_rate, byte_rate = measure_ceilings(device)
    ours, manifest = BundleRunner(bundle.path, device), bundle.manifest
    _, step, decode = ours.parts(BenchCase(manifest.width.native, manifest.height.native))

    def floor_us(signatures: list[OpSignature]) -> float:
        return sum(
            len(signature.nodes) * max(signature.flop() / flop_rate, signature.bytes() / byte_rate) * 1e6
            for signature in signatures
        )

    lines = []
    components = family_of(checkpoint).components(Target.of(bundle, str(device)))
    stepping = [components["unet"].variants()[-1], *(components[part] for part in checkpoint.controlnets)]
    for module, networks, work in (("unet", stepping, step), ("vae", [components["vae"]], decode)):
        signatures = []
        for each in networks:
            program = each.programs()[each.name]
            signatures += unique_ops(program, each.interface(each.name, program), each.native_dims())
        launches, times = _gpu_times(work) if on_gpu else _cpu_times(work)
        for name in sorted(times, key=times.__getitem__, reverse=True):
            own = [signature for signature in signatures if signature.label == name]
            label, floor = (str(own[0]), floor_us(own)) if own else (name, None)
            lines.append(Line(module, label, launches[name] / CALLS, times[name], floor))
        lines.append(
            Line(module, "total", launches.total() / CALLS, sum(times.values()), floor_us(signatures))
        )
    ours.pipe.close()
    return lines
