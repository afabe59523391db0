import json
import subprocess
import sys

from tests.support.commands import ROOT


def test_make_run_passes_the_model_and_the_prompt_as_text(tmp_path):
    recorder = tmp_path / "ait-diffusion"
    recorder.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))\n")
    recorder.chmod(0o755)
    text = """-it's "$5" $(shell touch a) `touch b` $$HOME; #é \\ $("""
    make = ["make", "--silent", "--file", ROOT / "Makefile", "--assume-old=.venv/.run", f"BIN={tmp_path}"]
    printed = subprocess.check_output([*make, "run", f"MODEL={text}", f"PROMPT={text}"], cwd=tmp_path)
    generate, bundle, *prompt = json.loads(printed)
    assert (generate, prompt) == ("generate", ["--", text])
    assert json.loads(bundle.removeprefix("--bundle=")) == ["compile", f"--model={text}"]
    assert list(tmp_path.iterdir()) == [recorder]
