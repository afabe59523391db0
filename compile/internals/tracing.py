"""A function as the graph that Inductor lowers, in one trace.

`torch.export` and AOTAutograd trace it three times, which is half of the time that a CPU module spends in
Python. They are there to remove mutation, and a Program made of PyTorch's ops has none.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ait_diffusion.runtime.utils.patching import patched


def trace(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], dynamic: Sequence[Collection[int]]
) -> torch.fx.GraphModule:
    """`function` takes the list of tensors. `dynamic` has the axes of each that vary."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def fake(example: Tensor, axes: Collection[int]) -> Tensor:
        sizes = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(example.ndim)]
        return mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes))

    fakes = list(map(fake, examples, dynamic))
    with mode, enable_python_dispatcher():
        graph = make_fx(lambda *tensors: function(list(tensors)), select_decomp_table())(*fakes)
    graph.graph.set_codegen(torch.fx.CodeGen())  # Plain arguments, as Inductor expects.
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


@contextmanager
def already_traced() -> Iterator[None]:
    """Have AOTInductor take a graph from `trace` as it is."""
    with (
        patched(compile_fx, "aot_export_module", lambda graph, *_, **__: (graph, None)),
        patched(compile_fx, "_unlift_graph", lambda _, graph, __: graph),
        # Every node has its fake tensor already.
        patched(compile_fx, "fake_tensor_prop", lambda _, fakes: fakes[0].fake_mode),
    ):
        yield
