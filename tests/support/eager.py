"""The real build and the real runtime, with each Program run on its reference ops instead of compiled.

That takes seconds where a compiler takes minutes. The slow tests repeat the same checks on compiled modules.
"""

import pickle
from concurrent.futures import Executor, Future
from pathlib import Path

import pytest

from ait_diffusion import compile_pipeline
from ait_diffusion.compile import build, cache
from ait_diffusion.compile.backends.base import Compiled
from ait_diffusion.compile.backends.inductor import backend as inductor
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.orchestration import steps, worker
from ait_diffusion.compile.orchestration.progress import Progress
from ait_diffusion.compile.settings import Settings
from ait_diffusion.runtime import modules
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.pipeline import Pipeline


class EagerModule(Module):
    def __init__(self, name, spec, files, device):
        super().__init__(name, spec, files, device)
        _, self.program = pickle.loads(Path(files.library).read_bytes())

    def _run(self, inputs, dims):
        outputs = self.program.run(inputs, self.weights)
        assert all(outputs[name].shape == spec.size(dims) for name, spec in self.spec.outputs.items())
        return {name: output.contiguous() for name, output in outputs.items()}


class InProcess:
    def __init__(self, *_):
        pass

    def call(self, function, *args, report, timeout):
        return function(*args, report)

    def stop(self):
        pass


class InThisThread(Executor):
    """A CUDA build of torch without a GPU crashes if it exports after a thread that exported has ended."""

    def submit(self, function, *args):
        (future := Future()).set_result(function(*args))
        return future


def pickled(program):
    return pickle.dumps((program.nodes(), program))  # In order, so with no deep recursion.


def write_program(task, library):
    library.write_bytes(pickled(task.program))
    return Compiled()


def lifted_once(component, lifted=Component.lifted, done={}):  # noqa: B006
    """Exporting is most of such a build, and many tests build the same networks."""
    settings = {key: value for key, value in component.config.items() if not key.startswith("_")}
    key = type(component), repr((settings, component.inputs(), component._has_odd_sizes()))
    if key not in done:
        done[key] = pickled(lifted(component))
    return pickle.loads(done[key])[1]


def use_eager(patch):
    patch.setitem(modules.LOADERS, "inductor", EagerModule)
    patch.setattr(inductor, "legalize", lambda program, _: program)  # The graph that a GPU gets.
    patch.setattr(inductor, "compile_module", write_program)
    patch.setattr(Component, "lifted", lifted_once)
    patch.setattr(worker, "Worker", InProcess)
    patch.setattr(steps, "ThreadPoolExecutor", lambda _: InThisThread())
    patch.setattr(build.preflight, "run_checks", lambda *_, **__: [])
    patch.setattr(cache, "fetch", lambda *_: None)
    patch.setattr(cache, "store", lambda *_: None)


def compile_eager(model, **options):
    """`compile_pipeline`, with every module loaded."""
    options = dict(device="cpu", backend="inductor", width=(32, 128), height=(32, 128), jobs=1) | options
    with pytest.MonkeyPatch.context() as patch:
        use_eager(patch)
        return _with_every_module(compile_pipeline(model, **options))


def _with_every_module(pipe):
    for name in pipe.bundle.manifest.modules:
        pipe.modules[name]
    return pipe


def build_eager(model, out, **settings):
    settings = dict(device="cpu", backend="inductor", width=(32, 128), height=(32, 128), jobs=1) | settings
    with pytest.MonkeyPatch.context() as patch, Progress() as progress:
        use_eager(patch)
        return build.build(Settings(str(model), out, **settings), progress).path


def load_eager(bundle):
    with pytest.MonkeyPatch.context() as patch:
        use_eager(patch)
        return _with_every_module(Pipeline.load(bundle))
