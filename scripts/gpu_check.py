"""Everything that needs a GPU: a full-size SD 1.5 build, its pictures and benchmarks, and the tests.

    python scripts/gpu_check.py --out DIR [--rehearse] [STAGE ...]

It works offline from a bare checkout, on seeded weights. With no stage named it runs them all, the most
valuable first. A stage makes what it needs, and reuses what an earlier run left in --work. Logs are
written as they come, and DIR/results.json after every stage.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from report import Report

ROOT = Path(__file__).resolve().parent.parent
BREADTH = ("512x768", "768x768", "384x640", "images=3", "images=8", "steps=4,guidance=1")
REHEARSAL_BREADTH = ("64x96,images=3,steps=2,guidance=1",)
SEED = "import sys, pathlib, torch; from ait_diffusion.compile.layouts import write_seeded as write; "
SEED += "write('sd-v1-5', pathlib.Path(sys.argv[1]), dtype=torch.float16)"


class Skipped(Exception):
    pass


class Failed(Exception):
    pass


@dataclass
class Check:
    out: Path
    work: Path
    rehearse: bool
    unbuilt: set[str] = field(default_factory=set)  # Bundles whose build has failed in this run.

    def __post_init__(self) -> None:
        self.home = self.work / "home"
        for folder in (self.home, self.out / "logs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.home / "logs").unlink(missing_ok=True)
        (self.home / "logs").symlink_to(self.out / "logs")  # They hold every timing of the tuner.

    def python(self, name: str, *args: object) -> str:
        """What Python printed. That goes to NAME.txt as it comes, and its messages to NAME.log."""
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "AIT_DIFFUSION_HOME": str(self.home),
            "AIT_DIFFUSION_TEST_HOME": str(self.home),
        }
        if self.rehearse:  # Compiling the peers would take most of the time.
            env |= {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1" if "bench" in args else "0"}
        printed, log = self.out / f"{name}.txt", self.out / f"{name}.log"
        with printed.open("w") as stdout, log.open("w") as stderr:
            command = [sys.executable, *map(str, args)]
            done = subprocess.run(command, cwd=ROOT, env=os.environ | env, stdout=stdout, stderr=stderr)
        if done.returncode:
            raise Failed(f"exit status {done.returncode}; see {printed.name} and {log.name}")
        return printed.read_text()

    def cli(self, name: str, *args: object) -> Any:
        return json.loads(self.python(name, "-m", "ait_diffusion", *args, "--json"))

    def pytest(self, name: str, *, aitemplate: bool) -> str:
        """Only files with GPU tests are named: the others import packages that a GPU's host may lack."""
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
        files = [path for path in files if (path.parent.name == "aitemplate") == aitemplate]
        return self.python(name, "-m", "pytest", "-v", "-m", "gpu", *files).splitlines()[-1].strip("= ")

    def checkpoint(self) -> Path | str:
        if self.rehearse:
            return "demo"
        if not (folder := self.work / "sd-v1-5").exists():
            partial = Path(tempfile.mkdtemp(dir=self.work)) / folder.name
            self.python("seed", "-c", SEED, partial)
            partial.rename(folder)
        return folder

    def bundle(self, name: str = "inductor") -> Path:
        """`name` is "inductor", "library" or "aitemplate". On a CPU, the first stands in for the last."""
        if name in self.unbuilt:
            raise Skipped(f"the {name} bundle did not build")
        if not (folder := self.work / name).exists():
            options: list[object] = ["--model", self.checkpoint(), "--out", folder]
            options += ["--device", "cpu"] if self.rehearse else ["--device", "cuda", "--batch-size", 8]
            options += [
                "--backend",
                "aitemplate" if name == "aitemplate" and not self.rehearse else "inductor",
            ]
            if name == "library":
                options.append("--library-kernels")
            self.unbuilt.add(name)
            self.python(f"build-{name}", "-m", "ait_diffusion", "compile", *options)
            self.unbuilt.remove(name)
        return folder

    def describe(self, name: str) -> dict[str, Any]:
        """A build's errors against diffusers. One that had to go without our kernels or PDL is a failure."""
        manifest = self.cli(f"manifest-{name}", "inspect", "--bundle", self.bundle(name))
        modules = manifest["modules"]
        if fallbacks := [text for module in modules.values() for text in module["fallbacks"]]:
            raise Failed(f"{fallbacks[0]}; see build-{name}.log")
        has_ours = any("triton" in module["kernels"] for module in modules.values())
        if has_ours and int(manifest["architecture"].removeprefix("sm_")) >= 90 and not manifest["pdl"]:
            raise Failed(f"the picture was right only without PDL; see build-{name}.log")
        errors = {
            key: max(case["error"] for case in m["verified"]) for key, m in modules.items() if m["verified"]
        }
        return {"picture": manifest["picture"], "errors": errors, "unet_kernels": modules["unet"]["kernels"]}

    def bench(self, name: str, peer: str, *bundles: str, cases: tuple[str, ...] = ()) -> Any:
        options = [f"--bundle={self.bundle(bundle)}" for bundle in ("inductor", *bundles)]
        if self.rehearse:
            options, cases = [*options, "--rounds=1"], cases or ("steps=2",)
        return self.cli(name, "bench", *options, f"--peer={peer}", *(f"--case={case}" for case in cases))

    def require(self, package: str) -> None:
        if not find_spec(package) and not (self.rehearse and package == "aitemplate"):
            raise Skipped(f"the package {package} is not installed")

    def script(self, name: str, script: str, result: str, *args: object) -> Any:
        self.python(name, f"scripts/{script}.py", *args, *["--steps", 4] * self.rehearse)
        return json.loads((self.out / result).read_text())

    def workflow_check(self, name: str, *parts: str, options: tuple[object, ...] = ()) -> Any:
        options += ("--out", self.out, "--work", self.work, *["--narrow", "--rounds", 1] * self.rehearse)
        return self.script(name, "workflow_check", f"{parts[0]}.json", *options, *parts)


def _aitemplate(check: Check) -> Any:
    check.require("aitemplate")
    return check.describe("aitemplate")


def _aitemplate_bench(check: Check) -> Any:
    check.require("aitemplate")
    return check.bench("aitemplate-bench", "none", "aitemplate")


def _aitemplate_tests(check: Check) -> Any:
    check.require("aitemplate")
    return check.pytest("aitemplate-tests", aitemplate=True)


def _serve(check: Check) -> Any:
    check.require("ts")
    options = ["--bundle", check.bundle(), "--out", check.out / "serve.json", "--seconds", 300]
    return check.script("serve-check", "serve_check", "serve.json", *options)


def _profile(check: Check) -> Any:
    rows = check.cli("profile", "bench", "--bundle", check.bundle(), "--profile")["rows"]
    return [row for row in rows if row["kernel"] == "total"]


STAGES: dict[str, Callable[[Check], Any]] = {
    # The main job: pictures against diffusers', the whole call's time and memory, and torch.compile's.
    "build": lambda check: check.describe("inductor"),
    "eager": lambda check: check.bench("eager", "eager"),
    "compile": lambda check: check.bench("compile", "compile"),
    # What else has never run on a GPU.
    "tests": lambda check: check.pytest("tests", aitemplate=False),
    "aitemplate": _aitemplate,
    "aitemplate-bench": _aitemplate_bench,
    "serve": _serve,
    # For tuning, and for breadth.
    "profile": _profile,
    "max-autotune": lambda check: check.bench("max-autotune", "max-autotune"),
    "library": lambda check: check.bench("library", "none", "library"),
    "verify": lambda check: check.cli("verify", "verify", "--bundle", check.bundle())["picture"],
    "breadth": lambda check: check.bench(
        "breadth", "compile", cases=REHEARSAL_BREADTH if check.rehearse else BREADTH
    ),
    "workflows": lambda check: check.workflow_check(
        "workflows", "image", "inpaint", "long", "lora", options=("--bundle", check.bundle())
    ),
    "aitemplate-tests": _aitemplate_tests,
    "sdxl": lambda check: check.workflow_check("sdxl", "sdxl-build", "sdxl-time"),
}
FOLDER = click.Path(path_type=Path, resolve_path=True)


@click.command(help=__doc__)
@click.option("--out", required=True, type=FOLDER, help="For results and logs.")
@click.option("--work", type=FOLDER, help="For checkpoints and bundles.  [default: under build/]")
@click.option("--rehearse", is_flag=True, help="Run each stage's commands on the CPU, with the demo model.")
@click.argument("stages", nargs=-1, type=click.Choice(list(STAGES)))
def main(out: Path, work: Path | None, rehearse: bool, stages: tuple[str, ...]) -> None:
    check = Check(
        out, work or ROOT / "build" / ("gpu-check-rehearsal" if rehearse else "gpu-check"), rehearse
    )
    report, failed = Report(out / "results.json", resume=True), False
    for name in stages or STAGES:
        try:
            report.add(name, {"passed": STAGES[name](check)})
        except Skipped as reason:
            report.add(name, {"skipped": str(reason)})
        except Exception as error:  # GPU time is scarce, so no stage's failure stops the others.
            report.add(name, {"FAILED": str(error) if isinstance(error, Failed) else repr(error)})
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
