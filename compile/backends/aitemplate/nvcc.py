"""Sources to objects, each compiled once on a machine, and objects to a library."""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.backends.aitemplate.kernels import Kernel
from ait_diffusion.compile.backends.base import CompileTask
from ait_diffusion.compile.orchestration.diagnostics import explain
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.errors import BuildError


def progress(stage: str, done: int, total: int) -> str:
    return f"{stage}: [{'#' * (20 * done // total):-<20}] {done}/{total}"


class Nvcc:
    def __init__(self, task: CompileTask, includes: Sequence[str]) -> None:
        self.module, self.jobs, self.report = task.name, task.target.jobs, task.report
        architecture = task.target.architecture
        if int(architecture.removeprefix("sm_")) < 80:
            raise BuildError(
                f"the aitemplate back end needs sm_80 or newer, and this GPU is {architecture}",
                fix="build with --backend inductor",
            )
        self._includes = [f"-I{folder}" for folder in (*includes, install.resource("static/include"))]
        self._flags = [
            f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}",
            *(
                "-std=c++17",
                "-w",
                "--expt-relaxed-constexpr",
                "-DNDEBUG",
                "-DCUTLASS_ENABLE_TENSOR_CORE_MMA=1",
            ),
            "-Xcompiler=-fPIC,-fno-strict-aliasing,-fvisibility=hidden",
        ]
        self._folder = paths.cache() / "aitemplate"
        self._folder.mkdir(parents=True, exist_ok=True)
        environment = [os.environ.get(f"NVCC_{end}_FLAGS") for end in ("PREPEND", "APPEND")]
        self.key = cache.make_key(self._flags, environment, install.versions(), install.digest())

    def compile(self, kernels: Mapping[Kernel, str], container: Path | None = None) -> list[Path]:
        """An object for each kernel, which maps to the op that it is for, and one for the container."""
        failed = threading.Event()

        def run(task: Callable[..., Path], *args: object) -> Path | None:
            try:
                return None if failed.is_set() else task(*args)
            except BaseException:
                failed.set()
                raise

        with ThreadPoolExecutor(self.jobs) as pool:
            futures = [pool.submit(run, self._container, container)] if container else []
            futures += [pool.submit(run, self._kernel, *pair) for pair in kernels.items()]
            stage = "compiling" if container else "compiling candidates"
            self.report(progress(stage, 0, len(futures)))
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                self.report(progress(stage, done, len(futures)))
        return [path for future in futures if (path := future.result())]

    def link(self, inputs: Sequence[Path], library: Path) -> None:
        # Without -z defs a missing symbol would only show when the library is loaded.
        self._run("the library", "-shared", "-Xlinker=-z,defs,-z,noexecstack,-s", "-o", library, *inputs)

    def _container(self, source: Path) -> Path:
        # It only launches kernels, and is very slow to optimise.
        self._run("the model container", "-O0", "-c", "-o", source.with_suffix(".o"), source)
        return source.with_suffix(".o")

    def _kernel(self, kernel: Kernel, purpose: str) -> Path:
        path = self._folder / f"{kernel.name}-{cache.make_key(self.key, kernel.source)[:16]}.o"
        with FileLock(path.with_suffix(".lock")):  # Another module's build may be at it.
            if not path.exists():
                with tempfile.TemporaryDirectory(prefix="ait-diffusion-") as scratch:
                    source = Path(scratch, f"{kernel.name}.cu")
                    source.write_text(kernel.source)
                    output = source.with_suffix(".o")
                    self._run(f"{kernel.name}, for {purpose}", "-O1", "-c", "-o", output, source)
                    cache.write_atomically(path, output.read_bytes())
        return path

    @contextmanager
    def _slot(self) -> Iterator[None]:
        """One of `jobs` slots, which all builds on this machine share."""
        locks = [FileLock(self._folder / f"job-{number}.lock") for number in range(self.jobs)]
        while True:
            for lock in locks:
                with suppress(Timeout), lock.acquire(blocking=False):
                    yield
                    return
            time.sleep(0.05)

    def _run(self, what: str, *args: str | Path) -> None:
        command = [
            install.nvcc(),
            "-ccbin",
            install.host_compiler(),
            *self._flags,
            *self._includes,
            *map(str, args),
        ]
        with self._slot():
            start = time.monotonic()
            try:
                done = subprocess.run(
                    command,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    errors="replace",
                    env=os.environ | {"LC_ALL": "C"},  # Errors are recognised in English.
                )
                status, output = done.returncode, done.stdout
            except OSError as error:
                status, output = 127, f"nvcc fatal : cannot run {command[0]}: {error.strerror}"
        with suppress(OSError):  # The log may be on a full disk.
            print(
                f"{what}: {time.monotonic() - start:.1f} s\n{shlex.join(command)}\n{output}", file=sys.stderr
            )
        if status:
            tools = ", ".join(f"{name} {version}" for name, version in install.versions().items())
            raise explain(
                self.module, output, None, exit_code=status, notes=[f"building {what}", f"with {tools}"]
            )
