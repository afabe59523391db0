"""Everything that needs a GPU: the tests, a full-size SD 1.5 build, its verification and its benchmarks.

    python scripts/gpu_check.py --out DIR [STAGE ...]

It works offline from a bare checkout, on seeded weights. With no stage named it runs them all. A stage
run alone makes what it needs, and reuses what an earlier run left in --work.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
BREADTH = ("512x768", "768x768", "384x640", "images=3", "images=8", "steps=4,guidance=1")
SEED = "import sys, pathlib, torch; from ait_diffusion.compile.layouts import write_seeded as write; "
SEED += "write('sd-v1-5', pathlib.Path(sys.argv[1]), dtype=torch.float16)"


class Skipped(Exception):
    pass


@dataclass
class Check:
    out: Path
    work: Path

    def python(self, result: str, *args: object) -> None:
        """Run Python, with its output in `result` and its messages in a log beside that."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        home = str(self.work / "home")
        env = {
            "PYTHONPATH": path,
            "HF_HUB_OFFLINE": "1",
            "AIT_DIFFUSION_HOME": home,
            "AIT_DIFFUSION_TEST_HOME": home,
        }
        with (
            (self.out / result).open("w") as output,
            (self.out / result).with_suffix(".log").open("w") as log,
        ):
            command = [sys.executable, *map(str, args)]
            subprocess.run(command, cwd=ROOT, env=os.environ | env, stdout=output, stderr=log, check=True)

    def cli(self, result: str, *args: object) -> None:
        self.python(result, "-m", "ait_diffusion", *args)

    def checkpoint(self) -> Path:
        if not (folder := self.work / "sd-v1-5").exists():
            partial = Path(tempfile.mkdtemp(dir=self.work)) / folder.name
            self.python("seed.txt", "-c", SEED, partial)
            partial.rename(folder)
        return folder

    def bundle(self, name: str = "inductor", *options: str) -> Path:
        if not (folder := self.work / name).exists():
            backend = "aitemplate" if name == "aitemplate" else "inductor"
            where = ["--model", self.checkpoint(), "--out", folder, "--device", "cuda", "--backend", backend]
            self.cli(f"build-{name}.txt", "compile", *where, "--batch-size", 8, *options)
        return folder

    def tests(self) -> None:
        self.python("tests.txt", "-m", "pytest", "-m", "gpu", "--ignore", "tests/aitemplate")

    def build(self) -> None:
        self.cli("manifest.json", "inspect", "--bundle", self.bundle(), "--json")

    def verify(self) -> None:
        self.cli("verify.json", "verify", "--bundle", self.bundle(), "--json")

    def bench(self) -> None:
        bundles = [
            self.bundle(),
            *(path for name in ("library", "aitemplate") if (path := self.work / name).exists()),
        ]
        peers = ["--peer", "eager", "--peer", "compile", "--peer", "max-autotune"]
        self.cli("bench.json", "bench", *(f"--bundle={bundle}" for bundle in bundles), *peers, "--json")

    def profile(self) -> None:
        self.cli("profile.txt", "bench", "--bundle", self.bundle(), "--profile")

    def breadth(self) -> None:
        cases = [f"--case={case}" for case in BREADTH]
        self.cli("breadth.json", "bench", "--bundle", self.bundle(), "--peer", "compile", *cases, "--json")

    def library(self) -> None:
        self.bundle("library", "--library-kernels")

    def aitemplate(self) -> None:
        _require("aitemplate")
        self.cli("aitemplate.json", "inspect", "--bundle", self.bundle("aitemplate"), "--json")

    def aitemplate_tests(self) -> None:
        _require("aitemplate")
        self.python("aitemplate-tests.txt", "-m", "pytest", "-m", "gpu", "tests/aitemplate")

    def serve(self) -> None:
        _require("ts")
        self.python(
            "serve.txt", "scripts/serve_check.py", "--bundle", self.bundle(), "--out", self.out / "serve.json"
        )

    def workflows(self) -> None:
        self._workflow_check("workflows.txt", "--bundle", self.bundle(), "image", "inpaint", "long", "lora")

    def sdxl(self) -> None:
        self._workflow_check("sdxl.txt", "sdxl-build", "sdxl-time")

    def _workflow_check(self, result: str, *args: object) -> None:
        self.python(result, "scripts/workflow_check.py", "--out", self.out, "--work", self.work, *args)


def _require(package: str) -> None:
    if not find_spec(package):
        raise Skipped(f"the package {package} is not installed")


STAGES: dict[str, Callable[[Check], None]] = {
    stage.__name__.replace("_", "-"): stage
    for stage in (
        Check.build,
        Check.verify,
        Check.tests,
        Check.library,
        Check.aitemplate,
        Check.aitemplate_tests,
        Check.bench,
        Check.profile,
        Check.breadth,
        Check.serve,
        Check.workflows,
        Check.sdxl,
    )
}


@click.command(help=__doc__)
@click.option(
    "--out", required=True, type=click.Path(path_type=Path, resolve_path=True), help="For results and logs."
)
@click.option(
    "--work",
    type=click.Path(path_type=Path, resolve_path=True),
    default=ROOT / "build/gpu-check",
    help="For checkpoints and bundles.  [default: build/gpu-check]",
)
@click.argument("stages", nargs=-1, type=click.Choice(list(STAGES)))
def main(out: Path, work: Path, stages: tuple[str, ...]) -> None:
    for folder in (out, work):
        folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in stages or STAGES:
        start, outcome = time.monotonic(), "passed"
        try:
            STAGES[name](Check(out, work))
        except Skipped as reason:
            outcome = f"skipped: {reason}"
        except subprocess.CalledProcessError:
            failed, outcome = True, f"FAILED: see the newest files in {out}"
        print(f"{name}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
