"""Everything that needs a GPU: a full-size SD 1.5 build, its images and benchmarks, and the tests.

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
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

ROOT = Path(__file__).resolve().parent.parent
BREADTH = ("512x768", "768x768", "384x640", "images=3", "images=8", "steps=4,guidance=1")
REHEARSAL_BREADTH = ("64x96,images=3,guidance=1",)
WORKFLOWS = ("img2img", "inpaint", "chunks=3", "lora=32")
SERVE_SECONDS = 300
WRITE_SEEDED = """import pathlib, sys, torch
from ait_diffusion.compile.checkpoint.seeded import write_seeded
write_seeded(sys.argv[1], pathlib.Path(sys.argv[2]), narrow=sys.argv[3] == "True", dtype=torch.float16)
"""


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

    def python(self, name: str, *args: object, timeout: float | None = None) -> str:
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
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | env, stdout=stdout, stderr=stderr, timeout=timeout
            )
        if done.returncode:
            raise Failed(f"exit status {done.returncode}; see {printed.name} and {log.name}")
        return printed.read_text()

    def cli(self, name: str, *args: object, timeout: float | None = None) -> Any:
        return json.loads(self.python(name, "-m", "ait_diffusion", *args, "--json", timeout=timeout))

    def pytest(self, name: str, *, aitemplate: bool) -> str:
        """Only files with GPU tests are named: the others import packages that a GPU's host may lack."""
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
        files = [path for path in files if (path.parent.name == "aitemplate") == aitemplate]
        return self.python(name, "-m", "pytest", "-v", "-m", "gpu", *files).splitlines()[-1].strip("= ")

    def checkpoint(self, architecture: str) -> Path | str:
        if self.rehearse and architecture == "sd-v1-5":
            return "demo"
        if not (folder := self.work / architecture).exists():
            partial = Path(tempfile.mkdtemp(dir=self.work)) / folder.name
            self.python(f"seed-{architecture}", "-c", WRITE_SEEDED, architecture, partial, self.rehearse)
            partial.rename(folder)
        return folder

    def build_options(self, name: str) -> list[object]:
        """On a CPU, the inductor back end stands in for AITemplate."""
        backend = "aitemplate" if name == "aitemplate" and not self.rehearse else "inductor"
        options: list[object] = ["--backend", backend, "--device", "cpu" if self.rehearse else "cuda"]
        if name == "sdxl":  # For one image of the native size, which builds soonest.
            side = 128 if self.rehearse else 1024
            options += ["--width", side, "--height", side, "--batch-size", 1, "--no-vae-encoder"]
        elif not self.rehearse:
            options += ["--batch-size", 8]
        if name == "library":
            options.append("--library-kernels")
        return ["--model", self.checkpoint("sdxl" if name == "sdxl" else "sd-v1-5"), *options]

    def bundle(self, name: str = "inductor") -> Path:
        """`name` is "inductor", "library" or "aitemplate" for SD 1.5, or "sdxl"."""
        if name in self.unbuilt:
            raise Skipped(f"the {name} bundle did not build")
        if not (folder := self.work / "bundles" / name).exists():
            options = [*self.build_options(name), "--out", folder]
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

    def bench(
        self,
        name: str,
        *options: object,
        bundles: Sequence[str] = ("inductor",),
        cases: Sequence[str] = ("",),
        timeout: float | None = None,
    ) -> Any:
        options += tuple(f"--bundle={self.bundle(bundle)}" for bundle in bundles)
        if self.rehearse:
            options, cases = (*options, "--rounds=1"), [f"{case},steps=2" for case in cases]
        return self.cli(name, "bench", *options, *(f"--case={case}" for case in cases), timeout=timeout)

    def require(self, package: str) -> None:
        if not find_spec(package) and not (self.rehearse and package == "aitemplate"):
            raise Skipped(f"the package {package} is not installed")


def _aitemplate(check: Check) -> Any:
    check.require("aitemplate")
    return check.describe("aitemplate")


def _aitemplate_bench(check: Check) -> Any:
    check.require("aitemplate")
    return check.bench("aitemplate-bench", "--peer=none", bundles=["inductor", "aitemplate"])


def _aitemplate_tests(check: Check) -> Any:
    check.require("aitemplate")
    return check.pytest("aitemplate-tests", aitemplate=True)


def _serve(check: Check) -> Any:
    check.require("ts")
    cases = ("",) if check.rehearse else ("", "512x768")
    return check.bench("serve", "--server=torchserve", "--requests=32", cases=cases, timeout=SERVE_SECONDS)


def _workflows(check: Check) -> Any:
    check.require("peft")
    return check.bench("workflows", "--peer=eager", cases=WORKFLOWS)


def _sdxl(check: Check) -> Any:
    return check.describe("sdxl") | check.bench("sdxl", "--peer=eager", bundles=["sdxl"], cases=["steps=20"])


def _profile(check: Check) -> Any:
    rows = check.cli("profile", "bench", "--bundle", check.bundle(), "--profile")["rows"]
    return [row for row in rows if row["kernel"] == "total"]


STAGES: dict[str, Callable[[Check], Any]] = {
    # The main job: images against diffusers', the whole call's time and memory, and torch.compile's.
    "build": lambda check: check.describe("inductor"),
    "eager": lambda check: check.bench("eager", "--peer=eager"),
    "compile": lambda check: check.bench("compile", "--peer=compile"),
    # What else has never run on a GPU.
    "tests": lambda check: check.pytest("tests", aitemplate=False),
    "aitemplate": _aitemplate,
    "aitemplate-bench": _aitemplate_bench,
    "serve": _serve,
    # For tuning, and for breadth.
    "profile": _profile,
    "max-autotune": lambda check: check.bench("max-autotune", "--peer=max-autotune"),
    "library": lambda check: check.bench("library", "--peer=none", bundles=["inductor", "library"]),
    "verify": lambda check: check.cli("verify", "verify", "--bundle", check.bundle())["picture"],
    "breadth": lambda check: check.bench(
        "breadth", "--peer=compile", cases=REHEARSAL_BREADTH if check.rehearse else BREADTH
    ),
    "workflows": _workflows,
    "aitemplate-tests": _aitemplate_tests,
    "sdxl": _sdxl,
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
    file, start, failed = out / "results.json", time.monotonic(), False
    # What an earlier run wrote stays until its stage runs again.
    results = json.loads(file.read_text()) if file.exists() else {"finished_at_s": {}}
    for name in stages or STAGES:
        try:
            results[name] = {"passed": STAGES[name](check)}
        except Skipped as reason:
            results[name] = {"skipped": str(reason)}
        except Exception as error:  # GPU time is scarce, so no stage's failure stops the others.
            results[name] = {"FAILED": str(error) if isinstance(error, Failed) else repr(error)}
            failed = True
        results["finished_at_s"][name] = seconds = round(time.monotonic() - start, 1)
        file.write_text(json.dumps(results, indent=2))
        click.echo(f"{seconds:5} s  {name}: {json.dumps(results[name])}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
