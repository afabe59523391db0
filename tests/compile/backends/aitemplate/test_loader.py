"""The loader on a real module, linked to a stand-in CUDA runtime that counts launches and runs nothing."""

import pytest
import torch

from ait_diffusion.runtime.bundle.manifest import Range
from ait_diffusion.runtime.errors import BundleError, ModuleError
from ait_diffusion.runtime.modules import load_module
from tests.compile.backends.aitemplate import stand_in
from tests.compile.backends.aitemplate.cases import CASES, SHAPES
from tests.compile.backends.aitemplate.conftest import build_case, needs_aitemplate

pytestmark = [pytest.mark.slow, needs_aitemplate]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, twins = tmp_path_factory.mktemp("case"), stand_in.write_toolkit(tmp_path_factory.mktemp("twins"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_HOME", str(twins))
        return folder, build_case(CASES["pointwise"](), folder).model_copy(
            update={"library": str(twins / "case.so")}
        )


@pytest.fixture
def load(built, monkeypatch):
    folder, spec = built
    stand_in.patch_torch(monkeypatch)
    return lambda **changes: load_module("aitemplate", folder, "case", spec.model_copy(update=changes), CPU)


@pytest.fixture
def runtime(built):
    return stand_in.counters(built[1].library)


@pytest.fixture
def inputs():
    return CASES["pointwise"]().example(SHAPES[0])


def test_launches_every_kernel_on_the_current_stream_in_silence(load, runtime, inputs, capfd):
    module, before = load(), runtime.launches.value
    outputs = module(**inputs)
    assert runtime.launches.value - before == sum(module.spec.kernels.values())
    assert runtime.last_stream.value == stand_in.STREAM
    assert {k: v.shape for k, v in outputs.items()} == {
        k: v.size(SHAPES[0]) for k, v in module.spec.outputs.items()
    }
    module.close()
    module.close()
    with pytest.raises(ModuleError, match="closed"):
        module(**inputs)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "spoil", "problem"),
    [
        ("time", lambda x: x[:1], "time has shape"),
        ("x", lambda x: x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1), "must be contiguous"),
        ("ids", lambda x: torch.full_like(x, 50), "ids holds 50, and must be from 0 to 49"),
        ("owner", lambda x: torch.full_like(x, -1), "owner holds -1, and must be from 0 to 1"),
    ],
)
def test_refuses_what_the_library_would_accept(load, runtime, inputs, name, spoil, problem):
    module, before = load(), runtime.launches.value
    with pytest.raises(ModuleError, match=problem):
        module(**inputs | {name: spoil(inputs[name])})
    assert runtime.launches.value == before


def test_a_failed_launch_raises_and_names_its_op(load, runtime, inputs, capfd):
    module = load()
    runtime.fail_at.value = runtime.launches.value
    with pytest.raises(
        RuntimeError, match=r"invalid configuration argument in concat_\w+, for concat in test"
    ):
        module(**inputs)
    assert not capfd.readouterr().err
    assert module(**inputs)


def test_refuses_a_library_that_is_not_the_manifests(load, built):
    with pytest.raises(BundleError, match="does not match its manifest"):
        load(dims=built[1].dims | {"batch": Range(min=1, max=4)})
    with pytest.raises(BundleError, match="cannot be loaded"):
        load(library="case.safetensors")


def test_memory_that_torch_cannot_give_is_its_error(load, monkeypatch):
    empty = torch.empty

    def scarce(*size, **options):
        if options.get("dtype") == torch.uint8:
            raise torch.OutOfMemoryError("none left")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    with pytest.raises(torch.OutOfMemoryError):
        load()
