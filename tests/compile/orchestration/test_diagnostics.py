"""Every compiler message here comes from a real run of g++."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from ait_diffusion.compile.orchestration.diagnostics import explain, fold

LOG = Path("/logs/unet.log")
MAIN = "int main() {}"


@pytest.fixture
def gxx(tmp_path):
    def run(source, *options, before=()):
        (path := tmp_path / "my kernel.cpp").write_text(source)
        command = [*before, "g++", str(path), "-o", str(tmp_path / "a.out"), *options]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
        assert result.returncode
        return result.stderr

    return run


def as_traceback(error):
    try:
        raise error
    except Exception:
        return traceback.format_exc()


@pytest.mark.parametrize("form", ["plain", "coloured", "raised by torch"])
def test_the_first_error_is_shown_with_its_place_cause_fix_and_log(gxx, form):
    source = '#warning "not an error: this"\n#include <curand_nothing.h>\n'
    output = gxx(source, *["-fdiagnostics-color=always"] * (form == "coloured"))
    if form == "raised by torch":
        from torch._inductor.exc import CppCompileError

        output = as_traceback(CppCompileError(["g++", "-Werror=return-type", "x.cpp"], output))
    lines = str(explain("UNet", output, LOG, exit_code=1)).splitlines()
    assert lines[:2] == [
        "UNet build failed in my kernel.cpp, line 2",
        "  fatal error: curand_nothing.h: No such file or directory",
    ]
    assert [line.split()[0] for line in lines[2:]] == ["cause:", "fix:", "log:"]
    assert "curand_nothing.h" in lines[2] and lines[-1] == f"log:   {LOG}"


@pytest.mark.parametrize(
    ("source", "options", "shown", "cause"),
    [
        ("#include <Python.h>", ["-nostdinc", "-I."], "Python.h: No such file", "Python's headers"),
        ("#include <absent/thing.h>", [], "absent/thing.h", "cannot find absent/thing.h"),
        (MAIN, ["-include", "absent.h"], "absent.h: No such file", "cannot find absent.h"),
        (MAIN, ["-labsent"], "cannot find -labsent", "libabsent.so"),
        ("int f(); int main() { return f(); }", [], "undefined reference to `f()'", "symbol"),
        (MAIN, ["-fno-such-option"], "-fno-such-option", "does not know an option"),
        (MAIN, ["-c", "-MD", "-MF", "/dev/full"], "No space left", "disk is full"),
        (MAIN, ["-wrapper", "sh,-c,kill -9 $$"], "Killed signal", "memory"),
    ],
)
def test_known_failures_get_a_cause_and_a_fix(gxx, source, options, shown, cause):
    error = explain("VAE", gxx(source, *options), LOG, exit_code=1)
    assert shown in error.what and cause in error.cause and error.fix


def test_an_unknown_failure_shows_its_first_error_with_templates_folded(gxx):
    source = """
        template <class...> struct Tile {};
        template <class T> using Wide = Tile<T, T, T, T>;
        int x = Wide<Wide<Wide<Wide<int>>>>().missing;
        int y = second_error;
    """
    output = gxx(source)
    error = explain("CLIP", output, LOG)
    assert len(output) > 2000 and len(error.what) < 250
    assert "line 4" in error.what and "no member named 'missing'" in error.what and not error.cause


def test_no_compiler():
    from torch._inductor.exc import InvalidCxxCompiler

    assert "install g++" in explain("CLIP", as_traceback(InvalidCxxCompiler()), LOG).fix


def test_a_python_failure_shows_the_exception_that_ended_the_build():
    survived = as_traceback(KeyError("survived"))
    code = "class Unsupported(Exception): pass\nraise Unsupported('no lowering for aten.foo\\n  in block 3')"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    error = explain("UNet", survived + output, LOG, exit_code=1)
    assert error.what == "UNet build failed\n  Unsupported: no lowering for aten.foo\n  in block 3"


@pytest.mark.parametrize(
    ("output", "exit_code", "expected"),
    [
        ("", -9, "memory runs out"),
        ("exporting\n", -11, "SIGSEGV"),
        ("", 3, "status 3"),
        ("starting\nsomething odd\n\n", 1, "something odd"),
    ],
)
def test_a_build_that_names_no_error(output, exit_code, expected):
    assert expected in str(explain("UNet", output, LOG, exit_code=exit_code))


def test_folding_keeps_short_lines_and_bounds_any_other():
    assert (
        fold("no match for 'operator<<' in std::vector<int>")
        == "no match for 'operator<<' in std::vector<int>"
    )
    assert fold("a->b < c in f<" + "g<int>, " * 100 + "int>()") == "a->b < c in f<...>()"
    assert len(explain("UNet", "x.cpp:1:1: error: " + "a<(: " * 1_000_000, LOG).what) < 400
