"""A failed build's output -> its first real error, the cause and the fix."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ait_diffusion.compile.backends.aitemplate.install import TESTED_COMMIT
from ait_diffusion.runtime.errors import BuildError, CodegenError

INSTALL_COMPILER = "install g++ (apt install g++, or dnf install gcc-c++), or point CXX at a C++ compiler"
INSTALL_PYTHON_HEADERS = "install them (apt install python3-dev, or dnf install python3-devel)"
INSTALL_TOOLKIT = "install the CUDA toolkit that matches torch's CUDA version, and point CUDA_HOME at it"
INSTALL_NVCC = "install the CUDA toolkit, and point CUDA_HOME at it or put its bin folder on the PATH"
FETCH_CUTLASS = "run `git submodule update --init --recursive` in AITemplate's checkout, and install it again"

_MAX_WIDTH = 300
_MAX_LINE = 20_000  # a template error can be a line of megabytes
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_SEVERITY = r"(?:fatal |catastrophic |internal compiler )?error"

# A tool's own error. The earliest line that matches any of these is the first error.
_TOOL_ERRORS = [
    re.compile(pattern)
    for pattern in (
        # gcc, clang and the assembler
        rf"(?P<file>[^\s:][^:]*):(?P<line>\d+):(?:\d+:)? (?P<text>(?i:{_SEVERITY}): .*)",
        # nvcc's front end
        rf"(?P<file>[^\s(][^(]*)\((?P<line>\d+)\): (?P<text>{_SEVERITY}(?: #[\w-]+)?: .*)",
        r"ptxas (?P<file>[^,]+), line (?P<line>\d+); (?P<text>(?:error|fatal) *: .*)",
        r"(?P<text>(?:nvcc|ptxas|nvlink|fatbinary) +(?:error|fatal) *: .*)",
        # the linker, whose lines precede the driver's "ld returned 1 exit status"
        r"(?:.*: )?(?P<text>(?:undefined reference to|multiple definition of) .*)",
        r"(?:\S*/)?(?P<text>ld(?:\.\w+)?: (?!warning)(?!.*in function).*)",
        # a compiler's driver, or an error with no place in a file
        rf"(?:\S*/)?(?P<text>(?:[\w.+-]+|<command-line>|<built-in>): {_SEVERITY}: .*)",
        r"(?P<text>(?:virtual memory exhausted|cc1plus: out of memory|LLVM ERROR).*)",
    )
]
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(?P<text>\w+(?:: .*|:)?)")


@dataclass(frozen=True)
class Known:
    """A failure that we recognise. `cause` and `fix` may use the pattern's groups, as in \\1."""

    pattern: str
    cause: str
    fix: str


_FREE_MEMORY = "lower --jobs, close other programs, or raise the container's memory limit"
_KILLED = Known(
    r"Killed signal terminated program|unable to execute command: Killed|died due to signal 9"
    r"|SIGKILL|^Killed$",
    "the build was killed, which the kernel does when memory runs out",
    _FREE_MEMORY,
)

# Faults of the machine. They explain whatever error follows from them, so the whole output is searched.
MACHINE_FAILURES = [
    Known(
        r"No space left on device|Disk quota exceeded",
        "the disk is full",
        "free some space, or point AIT_DIFFUSION_HOME and TMPDIR at a larger disk",
    ),
    _KILLED,
    Known(
        r"CUDA out of memory|CUDA error: out of memory",
        "the GPU ran out of memory",
        "stop other work on the GPU, or build for a smaller --batch-size, --width and --height",
    ),
    Known(
        r"virtual memory exhausted|cc1plus: out of memory|\bMemoryError\b|bad_alloc$|can't allocate memory",
        "the machine ran out of memory",
        _FREE_MEMORY,
    ),
]

# These are matched against the first error alone, in order.
KNOWN_ERRORS = [
    Known(r"cannot run \S*nvcc", "there is no nvcc", INSTALL_NVCC),
    Known(
        r"unsupported (?:GNU|clang) version!? ?([^!]*)",
        r"nvcc rejects this host compiler: \1",
        "point CXX at a g++ that this nvcc supports, or install a newer CUDA toolkit",
    ),
    Known(
        r"Failed to preprocess host compiler|Host compiler targets unsupported",
        "nvcc cannot run its host compiler",
        INSTALL_COMPILER,
    ),
    Known(
        r"Unsupported gpu architecture '(?:compute|sm)_(\w+)'",
        r"this nvcc cannot build for sm_\1",
        "install a CUDA toolkit that supports that GPU, and point CUDA_HOME at it",
    ),
    Known(
        r"error: '?((?:cutlass|cute)/[\w./]*)\W+(?:No such file|file not found)",
        r"AITemplate's CUTLASS submodule is empty or incomplete: it has no \1",
        FETCH_CUTLASS,
    ),
    Known(
        r"static assertion failed",
        "CUTLASS, or the CUDA toolkit, rejects this kernel's configuration",
        f"use AITemplate at commit {TESTED_COMMIT} with its own CUTLASS, or build with --backend inductor",
    ),
    Known(
        r"InvalidCxxCompiler|No working C\+\+ compiler|Failed to find C compiler|cannot execute .cc1plus",
        "there is no working C++ compiler",
        INSTALL_COMPILER,
    ),
    Known(
        r"\bPython\.h\W+(?:No such file|file not found)",
        "Python's headers are missing",
        INSTALL_PYTHON_HEADERS,
    ),
    Known(r"CUDA_HOME environment variable is not set", "there is no CUDA toolkit", INSTALL_TOOLKIT),
    Known(
        r"error: '?((?:cuda|cublas|curand|cub/|crt/|nv/|nvtx)[\w./]*)\W+(?:No such file|file not found)",
        r"the CUDA toolkit is missing or incomplete: it has no \1",
        INSTALL_TOOLKIT,
    ),
    Known(
        r"error: '?([\w./+-]+)'?:? (?:No such file|file not found)",
        r"the compiler cannot find \1",
        "install the package that provides it, or add its folder to CPLUS_INCLUDE_PATH",
    ),
    Known(
        r"cannot find -lcuda\b",
        "the linker cannot find libcuda.so, the driver's library",
        "add the toolkit's lib64/stubs folder to LIBRARY_PATH",
    ),
    Known(
        r"(?:cannot find|unable to find library) -l([\w+.-]+)",
        r"the linker cannot find lib\1.so",
        "install the package that provides it, or add its folder to LIBRARY_PATH",
    ),
    Known(
        r"undefined reference to|undefined symbol",
        "the module uses a symbol that none of its libraries defines",
        "check that LIBRARY_PATH and LD_LIBRARY_PATH name no other copy of torch, CUDA or libstdc++",
    ),
    Known(
        r"unrecognized command.line option|unknown argument|bad value .* for .-march",
        "the compiler does not know an option that the build needs",
        "point CXX at a newer g++",
    ),
    Known(r"internal compiler error", "the compiler crashed", "point CXX at another version of g++"),
    Known(r"TritonMissing|No module named 'triton'", "Triton is not installed", "pip install triton"),
    Known(
        r"out of resource: ([\w ]+)",
        r"a Triton kernel needs more \1 than this GPU has",
        "report this with the log and the GPU's name",
    ),
]


def explain(
    module: str, output: str, log: Path | None, *, exit_code: int | None = None, notes: Sequence[str] = ()
) -> BuildError:
    """The error to show for a failed build of `module`, given all that the build printed."""
    lines = [line[:_MAX_LINE].rstrip() for line in _COLOURS.sub("", output).splitlines()]
    place, error = _tool_error(lines) or ("", _python_error(lines))
    if exit_code is not None and exit_code < 0:
        # Tracebacks that a build survived do not explain its death.
        error = error if place else f"the build process died of {signal.Signals(-exit_code).name}"
    elif not error:
        status = "" if exit_code is None else f" and exited with status {exit_code}"
        error = next((line for line in reversed(lines) if line), f"the build printed nothing{status}")
    machine_failure = _recognise(MACHINE_FAILURES, "\n".join([error, *lines]))
    cause, fix = machine_failure or _recognise(KNOWN_ERRORS, error) or ("", "")
    shown = "".join(f"\n  {fold(line)}" for line in [*error.splitlines(), *notes])
    kind = BuildError if machine_failure else CodegenError
    return kind(f"{module} build failed{place}{shown}", cause=cause, fix=fix, log=log)


def fold(line: str) -> str:
    """Shorten a line by dropping template arguments, the most deeply nested first."""
    line = re.sub(r" \[with .*\]| \{aka [^{}]*\}", "", line.strip())
    for depth in (3, 2, 1):
        if len(line) > _MAX_WIDTH // 2:
            line = _fold_templates(line, depth)
    return line if len(line) <= _MAX_WIDTH else line[: _MAX_WIDTH - 3] + "..."


def _fold_templates(line: str, depth: int) -> str:
    kept: list[str] = []
    opened: list[int] = []
    for token in re.split(r"(operator[<>=]+|->|(?<=\w)<|>)", line):
        if token == "<":
            opened.append(len(kept) + 1)
        elif token == ">" and opened:
            start = opened.pop()
            if len(opened) == depth - 1:
                kept[start:] = ["..."]
        kept.append(token)
    return "".join(kept)


def _tool_error(lines: list[str]) -> tuple[str, str] | None:
    for line in lines:
        for pattern in _TOOL_ERRORS:
            if found := pattern.fullmatch(line):
                file = found.groupdict().get("file")
                return f" in {Path(file).name}, line {found['line']}" if file else "", found["text"]
    return None


def _python_error(lines: list[str]) -> str:
    """The exception that ended the build, with the first lines of its message."""
    starts = [number for number, line in enumerate(lines) if line.endswith(_TRACEBACK)]
    start = max(starts, default=len(lines))
    for number, line in enumerate(lines[start:], start):
        if found := _EXCEPTION.fullmatch(line):
            rest = [line for line in lines[number + 1 :] if line and "TORCHDYNAMO_VERBOSE" not in line]
            # Triton quotes the kernel's source first, and says what is wrong with it below a caret.
            carets = [index for index, line in enumerate(rest) if line.strip() == "^"]
            return "\n".join([found["text"], *(rest[carets[-1] + 1 :] if carets else rest)[:3]])
    return ""


def _recognise(table: list[Known], text: str) -> tuple[str, str] | None:
    for known in table:
        if found := re.search(known.pattern, text, re.MULTILINE):
            return found.expand(known.cause), found.expand(known.fix)
    return None
