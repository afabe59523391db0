import subprocess

import ait_diffusion
from ait_diffusion.runtime.utils.child import start_module


def test_a_child_imports_our_copy_of_the_package_and_keeps_the_users_path(tmp_path, monkeypatch):
    for folder in ("other/ait_diffusion", "here/json"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "__init__.py").write_text("raise ImportError('the wrong copy')")
    (tmp_path / "other/probe.py").write_text(
        "import json, ait_diffusion; print(ait_diffusion.__file__, end='')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "other"))
    child = start_module("probe", stdout=subprocess.PIPE, cwd=tmp_path / "here")
    assert child.communicate()[0].decode() == ait_diffusion.__file__
