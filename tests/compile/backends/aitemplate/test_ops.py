"""Every lowering against its reference, through the real loader and a CUDA graph."""

import pytest
import torch

from ait_diffusion.compile.verify.reference import exact_fp32
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.modules import load_module
from ait_diffusion.runtime.verify.modules import relative_error, run_in_order
from tests.compile.backends.aitemplate.cases import CASES, SHAPES, widen
from tests.compile.backends.aitemplate.conftest import build_case, needs_aitemplate

pytestmark = [pytest.mark.gpu, pytest.mark.slow, needs_aitemplate]
GPU = torch.device("cuda", 0)


def check(name, folder, **options):
    case, reference = CASES[name](), CASES[name]().program()
    spec, device, errors = build_case(case, folder, **options), Device(GPU), {}
    weights = widen(case.weights(reference), GPU)
    with device.use(), exact_fp32():
        module = load_module("aitemplate", folder, name, spec, GPU)
        for dims in [*SHAPES, *SHAPES[:2]]:  # The last two replay graphs that other shapes have run after.
            inputs = case.example(dims)
            found = run_in_order(device, [module], inputs)
            for output, expected in reference.run(widen(inputs, GPU), weights).items():
                errors[output, *dims.values()] = relative_error(found[output], expected)
    device.close(module)
    print(name, f"worst error {max(errors.values()):.1e}", spec.kernels)
    assert not {
        key: f"{error:.1e}"
        for key, error in errors.items()
        if not error < torch.finfo(getattr(torch, case.dtype)).eps
    }


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name, tmp_path):
    check(name, tmp_path)


def test_profiles_once(tmp_path_factory, capsys):
    check("convolutions", tmp_path_factory.mktemp("first"), tune=True)
    capsys.readouterr()
    build_case(CASES["convolutions"](), tmp_path_factory.mktemp("second"), tune=True)
    assert "profiling" not in capsys.readouterr().out


def test_activations_are_torchs_memory_and_a_replayed_bad_index_gives_nan(tmp_path):
    case = CASES["pointwise"]()
    spec, device, before = build_case(case, tmp_path), Device(GPU), torch.cuda.memory_allocated()
    with device.use():
        module = load_module("aitemplate", tmp_path, "pointwise", spec, GPU)
        assert torch.cuda.memory_allocated() > before + 1e6
        inputs = case.example(SHAPES[0])
        run_in_order(device, [module], inputs)
        outputs = run_in_order(device, [module], inputs | {"ids": inputs["ids"] + 10**9})
        assert outputs.pop("y8_add").isnan().all()
        del outputs
    device.close(module)
    assert torch.cuda.memory_allocated() <= before + 4096  # Torch keeps a generator's state for graphs.
