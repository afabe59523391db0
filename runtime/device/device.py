"""The one owner of a worker's device: its stream, buffers and CUDA graphs."""

import os
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

import ait_diffusion
from ait_diffusion.runtime.device.cuda_graph import capture
from ait_diffusion.runtime.device.host import fork_error
from ait_diffusion.runtime.device.host_memory import keeping_freed_memory
from ait_diffusion.runtime.device.openmp import SpinLimiter
from ait_diffusion.runtime.errors import AitDiffusionError, DeviceError, DeviceMemoryError, ModuleError
from ait_diffusion.runtime.modules.base import Module

MAX_CALLS = 24  # Shapes whose buffers and graphs are kept, the least recently used going first.
MAX_GRAPHS = 2 * MAX_CALLS  # With those of evicted shapes. At this many, all are captured anew.

# torch keeps a cuBLAS workspace for every stream that it has seen, so closed devices pass theirs on.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def _take_stream(device: torch.device) -> torch.cuda.Stream:
    try:
        return _idle_streams[device].pop()
    except IndexError:
        return torch.cuda.Stream(device)


@dataclass
class CapturedCall:
    """A module at one shape: its static input buffers and, on a GPU, the CUDA graph that reads them."""

    module: Module
    inputs: dict[str, Tensor]
    filled_for: object = None  # The caller's note of what it last put in the buffers.
    graph: torch.cuda.CUDAGraph | None = None
    outputs: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Event:
    """A CUDA event whose errors are explained. On a CPU, where nothing is queued, it is always complete."""

    device: "Device"
    event: torch.cuda.Event | None

    def synchronize(self) -> None:
        """Return when the work queued before the event is done. Other threads can queue more meanwhile."""
        if self.event is not None:
            with self.device.explaining_errors():
                self.event.synchronize()


class Device:
    """A stream's graphs share one cuBLAS workspace, which torch frees with any of them. So they are only
    ever destroyed all together, and the graph of an evicted shape lingers until then.
    """

    def __init__(self, device: torch.device, *, pdl: bool = False) -> None:
        self.torch_device, self.name = device, str(device)
        self._pdl = pdl
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._calls: OrderedDict[Hashable, CapturedCall] = OrderedDict()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Those of `_calls`, and those that linger.
        self._in_flight: dict[str, None] = {}  # Modules launched since the device was last seen to be well.
        self._unusable: DeviceError | None = None
        self._stream = _take_stream(device) if device.type == "cuda" else None
        self._failed_allocations = self._count_failed_allocations()
        self._host_memory = ExitStack()
        spins_long = device.type == "cpu" and ait_diffusion.OPENMP_SPINS_LONG
        self._around_calls = SpinLimiter().watching if spins_long else nullcontext
        if device.type == "cpu":
            self._host_memory.enter_context(keeping_freed_memory())
            weakref.finalize(self, self._host_memory.close)

    @contextmanager
    def use(self) -> Iterator[None]:
        """Hold the device, with its stream current. All device work happens inside this."""
        if os.getpid() != self._pid:
            raise fork_error(self.name)
        with self._lock, self.explaining_errors(), torch.no_grad(), ExitStack() as stack:
            self.check_usable()
            if self._stream:
                stack.enter_context(torch.cuda.device(self.torch_device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def check_usable(self) -> None:
        if self._unusable:
            raise self._unusable.with_traceback(None)

    def upload(self, tensor: Tensor) -> Tensor:
        """A copy on the device, made without waiting for the stream."""
        return tensor.pin_memory().to(self.torch_device, non_blocking=True) if self._stream else tensor

    def download(self, *tensors: Tensor) -> list[Tensor]:
        """Wait for host copies. Call it without holding the device, so that other threads can go on."""
        pinned: list[Tensor] = []
        try:
            with self.use():
                pinned.extend(tensor.to("cpu", non_blocking=True) for tensor in tensors)
                event = self.record_event()
            event.synchronize()
            self._clear_in_flight()
            return [tensor.clone() for tensor in pinned]
        finally:
            # Freeing pinned memory records an event on the stream, which must not happen during a capture.
            with self._lock:
                pinned.clear()

    def record_event(self) -> Event:
        with self.use():
            return Event(self, self._stream.record_event() if self._stream else None)

    def run(self, module: Module, **inputs: Tensor) -> dict[str, Tensor]:
        self._in_flight[module.name] = None
        with self._around_calls():
            return module(**inputs)

    def prepare(self, module: Module, dims: Mapping[str, int]) -> CapturedCall:
        key = (module.name, *dims.items())
        if key not in self._calls:
            inputs = {
                name: torch.zeros(spec.size(dims), dtype=getattr(torch, spec.dtype), device=self.torch_device)
                for name, spec in module.spec.inputs.items()
            }
            self._calls[key] = CapturedCall(module, inputs)
            if len(self._calls) > MAX_CALLS:
                _, evicted = self._calls.popitem(last=False)
                evicted.graph, evicted.outputs = None, {}
        self._calls.move_to_end(key)
        return self._calls[key]

    def replay(self, call: CapturedCall) -> dict[str, Tensor]:
        """Run `call` on its buffers. Graphs share memory, so the outputs last until the next replay."""
        if call.graph:
            self._in_flight[call.module.name] = None
            call.graph.replay()
            return call.outputs
        if len(self._graphs) >= MAX_GRAPHS:
            self._synchronize()
            self._destroy_graphs()
            torch.cuda.empty_cache()  # Nothing else gives their pool back.
        outputs = self.run(call.module, **call.inputs)
        if self._stream:
            # That run loaded the kernels and chose the libraries' algorithms, which a capture cannot do.
            self._capture(call)
        return outputs

    def close(self, *modules: Module) -> None:
        """Wait for queued work, then give back the buffers, the graphs and the weights of `modules`."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._unusable:
                with self.use():
                    self._release(*modules)
                if self._stream:
                    _idle_streams[self.torch_device].append(self._stream)
            self._host_memory.close()
            self._unusable = DeviceError("the pipeline is closed", fix="load it again with Pipeline.load")

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            with self._lock:
                raise self._explain(error) from error

    def _capture(self, call: CapturedCall) -> None:
        self._synchronize()
        self._in_flight[call.module.name] = None
        pool = self._graphs[0].pool() if self._graphs else None
        try:
            call.graph, call.outputs = capture(lambda: call.module(**call.inputs), pool, pdl=self._pdl)
        except BaseException:
            self._destroy_graphs()  # The failed one is gone, and the workspace with it.
            raise
        self._graphs.append(call.graph)

    def _destroy_graphs(self) -> None:
        """With the stream idle. It is explicit because a caller or a traceback may still hold a Call."""
        for call in self._calls.values():
            call.graph, call.outputs = None, {}
        while self._graphs:
            self._graphs.pop().reset()

    def _clear_in_flight(self) -> None:
        """If the stream is idle, forget its modules, so that a later fault is not blamed on them."""
        with self._lock:
            if not self._stream or self._stream.query():
                self._in_flight.clear()

    def _explain(self, error: RuntimeError) -> AitDiffusionError:
        where = f"{' or '.join(self._in_flight) or 'the pipeline'} on {self.name}"
        try:
            self._synchronize()
        except RuntimeError as fault:
            self._unusable = self._unusable or DeviceError(
                f"CUDA failed in {where}",
                cause=str(fault).splitlines()[0],
                fix="restart the process: CUDA cannot recover from this inside it",
            )
            return self._unusable
        # A module reports a failed allocation like any other failure, but the allocator counts them.
        before, self._failed_allocations = self._failed_allocations, self._count_failed_allocations()
        if isinstance(error, torch.OutOfMemoryError) or self._failed_allocations > before:
            self._release()
            return DeviceMemoryError(f"out of memory in {where}", fix="draw fewer or smaller images at once")
        return ModuleError(f"{where} failed", cause=str(error).partition("\n")[0])

    def _count_failed_allocations(self) -> int:
        return torch.cuda.memory_stats(self.torch_device).get("num_ooms", 0) if self._stream else 0

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()
        self._in_flight.clear()

    def _release(self, *modules: Module) -> None:
        self._synchronize()
        self._destroy_graphs()
        self._calls.clear()
        for module in modules:
            module.close()
        if self._stream:
            torch.cuda.empty_cache()
