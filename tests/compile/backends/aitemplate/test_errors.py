"""Every message here comes from a real run of nvcc on a small source."""

import os
import subprocess

import pytest

from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.orchestration.diagnostics import explain
from tests.compile.backends.aitemplate.conftest import needs_nvcc

pytestmark = needs_nvcc
KERNEL = "__global__ void kernel(float* x) { *x = 1; }\n"
NESTED = "Tile<" * 12 + "Shape<128, 128, 24>" + ", Shape<64, 64, 32>>" * 12
ASSERTION = f"""
template <int M, int N, int K> struct Shape {{}};
template <class A, class B> struct Tile {{}};
template <class T> struct Mma {{ static_assert(sizeof(T) > 1, "The pipeline needs two warp-level steps."); }};
Mma<{NESTED}> mma;
"""


@pytest.fixture
def nvcc(tmp_path):
    (tmp_path / "full.ii").symlink_to("/dev/full")

    def run(source, *options):
        (tmp_path / "conv.cu").write_text(source)
        command = [install.nvcc(), "conv.cu", *options]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"LC_ALL": "C"}
        )
        assert done.returncode
        return explain("unet", done.stdout + done.stderr, None, exit_code=done.returncode)

    return run


@pytest.mark.parametrize(
    ("source", "options", "shown", "cause"),
    [
        ("#include <cutlass/absent.h>", ["-c"], "conv.cu, line 1", "CUTLASS submodule is empty"),
        (
            "#include <curand_absent.h>",
            ["-c"],
            "curand_absent.h: No such file",
            "toolkit is missing or incomplete",
        ),
        (
            KERNEL,
            ["-c", "-U__GNUC__", "-D__GNUC__=99"],
            "unsupported GNU version",
            "rejects this host compiler",
        ),
        (KERNEL, ["-c", "-ccbin", "/absent/g++"], "host compiler", "cannot run its host compiler"),
        (KERNEL, ["-c", "-gencode=arch=compute_30,code=sm_30"], "Unsupported gpu", "cannot build for sm_30"),
        (ASSERTION, ["-ptx"], "needs two warp-level steps", "rejects this kernel's configuration"),
        (KERNEL, ["-E", "-o", "full.ii"], "No space left", "disk is full"),
        ("int f(); int main() { return f(); }", ["-x", "c++"], "undefined reference to `f()'", "symbol"),
    ],
)
def test_known_failures_get_a_cause_and_a_fix(nvcc, source, options, shown, cause):
    error = nvcc(source, *options)
    assert shown in error.what and cause in error.cause and error.fix
    assert len(error.what) < 400


def test_a_compiler_killed_for_memory(nvcc, tmp_path):
    (tmp_path / "g++").write_text('#!/bin/sh\ncase "$*" in *conv.cu*) kill -9 $$;; esac\nexec g++ "$@"\n')
    (tmp_path / "g++").chmod(0o755)
    error = nvcc(KERNEL, "-c", "-ccbin", str(tmp_path / "g++"))
    assert "memory" in error.cause and "--jobs" in error.fix


def test_an_unknown_failure_shows_its_first_error_with_templates_folded(nvcc):
    source = ASSERTION.replace("> 1", "> 0") + "int first = mma.absent;\nint second = nothing;\n"
    error = nvcc(source, "-ptx")
    assert error.what.startswith('unet build failed in conv.cu, line 6\n  error: class "Mma<')
    assert 'Shape<...>>>" has no member "absent"' in error.what and not error.cause
