import json
import subprocess
import sys

import pytest

from tests.support.commands import ROOT

TEXT = """-it's "$5" $(shell touch a) `touch b` $$HOME; #é \\ $("""
BUNDLE = f"--bundle={json.dumps(['compile', f'--model={TEXT}'])}"  # What the recorder gave as its path.


@pytest.mark.parametrize(
    ("target", "last_command"),
    [("run", ["generate", BUNDLE, "--", TEXT]), ("serve", ["serve", "--server=http", BUNDLE])],
)
def test_make_passes_the_model_and_the_prompt_as_text(tmp_path, target, last_command):
    recorder = tmp_path / "ait-diffusion"
    recorder.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))\n")
    recorder.chmod(0o755)
    make = ["make", "--silent", "--file", ROOT / "Makefile", "--assume-old=.venv/.run", f"BIN={tmp_path}"]
    printed = subprocess.check_output([*make, target, f"MODEL={TEXT}", f"PROMPT={TEXT}"], cwd=tmp_path)
    assert json.loads(printed) == last_command
    assert list(tmp_path.iterdir()) == [recorder]
