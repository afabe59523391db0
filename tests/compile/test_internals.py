"""torch's and Triton's private parts are used in one place, and nothing in them changes at import."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import count

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from ait_diffusion.compile.internals.inductor import declaring_every_array
from tests.support.commands import ROOT, python

FOLDERS = ("compile", "runtime", "handlers", "ait_diffusion/bench", "ait_diffusion/cli")
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
PRIVATE = r"(torch|triton)(\.\w+)*\._[a-zA-Z]|triton\.(backends|compiler|runtime)\b"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_private_parts_are_used_in_one_place():
    users = {
        str(path.relative_to(ROOT))
        for path in SOURCES
        if re.search(PRIVATE, "\n".join([path.read_text(), *imports(path)]))
    }
    # The runtime cannot import compile/. It loads a bare AOTInductor library, and puts off importing Dynamo.
    in_runtime = {"runtime/modules/inductor.py", "runtime/utils/imports.py"}
    assert {name for name in users if "/internals/" not in name} == in_runtime
    assert not [path for path in SOURCES if any(name.startswith("unittest") for name in imports(path))]


def test_whatever_the_source_imports_is_declared():
    requirements = [*PROJECT["dependencies"], *sum(PROJECT["optional-dependencies"].values(), [])]  # noqa: RUF017
    declared = {canonicalize_name(Requirement(text).name) for text in requirements}
    imported = {name.partition(".")[0] for path in SOURCES for name in imports(path)}
    providers = packages_distributions()
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names - {"ait_diffusion"}
        if name in providers and not declared & set(map(canonicalize_name, providers[name]))
    }
    assert "cuda" in providers and not undeclared


def test_the_range_of_torch_ends_at_the_release_that_ci_tests():
    (admitted,) = (r.specifier for r in map(Requirement, PROJECT["dependencies"]) if r.name == "torch")
    major, minor, patch = re.search(
        r"torch==(\d+)\.(\d+)\.(\d+)", (ROOT / "requirements-newest.txt").read_text()
    ).groups()
    assert f"{major}.{minor}.{patch}" in admitted and f"{major}.{int(minor) + 1}.0" not in admitted


def test_patches_last_only_while_our_kernels_are_being_built():
    code = """
        import importlib, pkgutil, sympy, torch
        from torch._higher_order_ops import triton_kernel_wrap
        from torch._inductor import cpp_builder, lowering
        from torch._inductor.codegen import cpp_wrapper_gpu, wrapper
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        from triton.backends.nvidia import driver

        owners = [triton_kernel_wrap, cpp_builder, driver, sympy.Expr, CachingAutotuner]
        owners += [cpp_wrapper_gpu.CppWrapperGpu, wrapper.PythonWrapperCodegen]
        state = lambda: [dict(lowering.lowerings), *(dict(vars(owner)) for owner in owners)]
        before = state()
        for package in ("internals", "kernels", "autotune", "backends.inductor"):
            package = importlib.import_module(f"ait_diffusion.compile.{package}")
            for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        assert state() == before and not hasattr(torch.ops.ait_diffusion, "launch")

        from ait_diffusion.compile.internals.triton_lowering import lowering_launches

        with lowering_launches():
            assert state() != before
        assert state() == before
    """
    python(code)


def test_an_array_of_sizes_is_declared_in_every_scope_that_uses_it():
    wrapper = object.__new__(CppWrapperCpu)
    vars(wrapper).update(codegen_int_array_var_cache={}, declared_int_array_vars=set(), int_array_id=count())
    wrapper._int_array_writeline_targets = []
    with declaring_every_array():
        for _ in range(20):
            scope = []
            name = wrapper.codegen_int_array_var("{2, 3}", scope.append)
            assert wrapper.codegen_int_array_var("{2, 3}", scope.append) == name
            assert len(scope) == 1 and name in scope[0]
