"""Start one of this package's modules in a child process."""

import os
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

import ait_diffusion


def start_module(module: str, *args: str, **popen: Any) -> subprocess.Popen[bytes]:
    """The child imports the copy of the package that this process did, and nothing from its working folder.

    It leads a session of its own, so Ctrl-C goes to the parent alone, and one signal reaches all it starts.
    """
    root = str(Path(ait_diffusion.__file__).parents[1])
    # An installed copy is found anyway, and naming its folder would put that ahead of the user's path.
    path = [] if root in site.getsitepackages() else [root]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, "-P", "-m", module, *args]
    return subprocess.Popen(command, env=environment, start_new_session=True, **popen)
