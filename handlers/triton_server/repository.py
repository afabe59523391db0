"""Write a Triton model repository."""

import tempfile
from pathlib import Path

from ait_diffusion.handlers.packaging import check_name, payload, write_folder
from ait_diffusion.handlers.triton_server.model_config import model_config
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import RequestError

HERE = Path(__file__).parent
STREAM_MODEL = """\
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # the repository's code, not the host's

from ait_diffusion.handlers.triton_server.stream_model import TritonPythonModel  # noqa: E402, F401
"""


def package(bundle: Bundle, output: Path, name: str = "sd") -> list[str]:
    """Add two models to the repository at `output`, and return their names.

    Triton lets a model stream or answer plain calls, not both. NAME_stream holds the weights, and NAME
    passes plain calls on to it.
    """
    stream = f"{check_name(name)}_stream"
    for model in (name, stream):
        if (output / model).exists():
            raise RequestError(
                f"{output / model} exists", fix="remove it, or give another --name or --output"
            )
    bundle.check_hashes()
    gpu = bundle.manifest.device_type == "cuda"
    files = {
        f"{stream}/config.pbtxt": model_config(stream, gpu=gpu, streams=True, parameters={}),
        f"{stream}/1/model.py": STREAM_MODEL,
        **{f"{stream}/1/{file}": content for file, content in payload(bundle).items()},
        f"{name}/config.pbtxt": model_config(name, gpu=False, streams=False, parameters={"target": stream}),
        f"{name}/1/model.py": HERE / "unary_model.py",
    }
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output, prefix=".package-") as scratch:  # Triton skips dot folders
        write_folder(files, Path(scratch))
        for model in (stream, name):
            Path(scratch, model).rename(output / model)
    return [name, stream]
