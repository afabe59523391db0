"""Capture of a module call as a CUDA graph, with programmatic dependent launch (PDL) for our kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# Kernels so named call griddepcontrol.wait before they touch global memory, so from Hopper on they may start
# while the previous kernel still runs.
PDL_KERNEL_PREFIX = "aitd_"
# Where that has been verified after a library's kernel too. Elsewhere it applies only between two of ours.
PDL_PROVEN = {(9, 0)}


def capture(run: Callable[[], T], pool: Any = None, *, pdl: bool = False) -> tuple[torch.cuda.CUDAGraph, T]:
    """Record `run` on the current stream, which must not be the default one.

    Destroying a graph frees the cuBLAS workspace of its stream, which the stream's other graphs still
    point to (pytorch issue 193402). A failed capture has that effect too.
    """
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        try:
            result = run()
        finally:
            graph.capture_end()
        if pdl and (capability := torch.cuda.get_device_capability()) >= (9, 0):
            _enable_pdl(graph.raw_cuda_graph(), after_libraries=capability in PDL_PROVEN)
        graph.instantiate()
    except BaseException:
        graph.reset()  # Now, and not whenever the traceback lets go of it.
        raise
    return graph, result


def _driver(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise RuntimeError(f"CUDA error: {function.__name__} returned {status!r}")
    return results[0] if len(results) == 1 else results


def _enable_pdl(handle: int, after_libraries: bool) -> None:
    """AOTInductor cannot launch with this attribute, but a captured graph's edges can be given it."""
    from cuda.bindings import driver

    def kernel_name(node: Any) -> str | None:
        if _driver(driver.cuGraphNodeGetType, node) != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
            return None
        try:
            function = _driver(driver.cuGraphKernelNodeGetParams, node).func
            return _driver(driver.cuFuncGetName, function).decode()
        except RuntimeError:  # Libraries can load kernels in ways that leave no function to name.
            return ""

    # CUDA 13 gave the plain names to the calls that take edge data.
    edges, remove, add = (
        getattr(driver, f"cuGraph{name}_v2", None) or getattr(driver, f"cuGraph{name}")
        for name in ("GetEdges", "RemoveDependencies", "AddDependencies")
    )
    graph = driver.CUgraph(handle)
    *_, count = _driver(edges, graph, 0)
    if not count:
        return
    default_edge, programmatic_edge = driver.CUgraphEdgeData(), driver.CUgraphEdgeData()
    programmatic_edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    programmatic_edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    for before, after in zip(*_driver(edges, graph, count)[:2], strict=True):
        if PDL_KERNEL_PREFIX not in (kernel_name(after) or "") or (previous := kernel_name(before)) is None:
            continue
        if after_libraries or PDL_KERNEL_PREFIX in previous:
            _driver(remove, graph, [before], [after], [default_edge], 1)
            _driver(add, graph, [before], [after], [programmatic_edge], 1)
