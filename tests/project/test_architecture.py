"""The rules that docs/architecture.md states."""

import re
from typing import get_args

import pytest

from ait_diffusion.compile import cache
from ait_diffusion.compile import families as build_families
from ait_diffusion.runtime import families as runtime_families
from ait_diffusion.runtime.bundle.manifest import FamilyName
from tests.support.commands import ROOT


def files_with(pattern, *folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert paths
    return {str(path.relative_to(ROOT)) for path in paths if re.search(pattern, path.read_text())}


def test_imports_point_one_way():
    assert not files_with(
        r"ait_diffusion\.(compile|bench|cli)\b|(import|from) triton\b", "runtime", "handlers"
    )
    assert not files_with(r"ait_diffusion\.handlers\b", "runtime", "compile")


def test_each_family_has_one_class_on_each_side_and_nothing_else_asks_for_it():
    names = sorted(get_args(FamilyName))
    assert (
        sorted(family.name for family in build_families.FAMILIES)
        == sorted(runtime_families.FAMILIES)
        == names
    )
    askers = files_with(
        r"manifest\.family\b|family\.name [=!i]", "compile", "runtime", "handlers", "ait_diffusion/bench"
    )
    assert askers == {"runtime/families/__init__.py"}


def test_a_source_pattern_that_matches_nothing_is_an_error_and_none_of_ours_does():
    with pytest.raises(FileNotFoundError, match="kernels/moved"):
        cache.source_digest("kernels/*.py", "kernels/moved.py")
    users = files_with(r"cache\.source_digest\(", "compile")
    patterns = [p for name in users for p in re.findall(r'"([\w/*]+\.py)"', (ROOT / name).read_text())]
    assert len(patterns) > 10 and cache.source_digest(*patterns)
