"""The requests that `generate` reads from a file of prompts, or from an image that it wrote."""

import json
import re
from pathlib import Path
from typing import Any

from PIL import Image

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.parameters import KEY, Parameters


def read_prompts(path: Path) -> dict[str, dict[str, Any]]:
    """By where it stands, each line that is not blank: a prompt, or a JSON object of options."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text (byte {error.start})", fix="save it as UTF-8") from None
    requests = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        where = f"{path}, line {number}"
        if "\0" in line:
            raise RequestError(f"{where} is not UTF-8 text", fix="save it as UTF-8")
        try:
            if line:
                requests[where] = json.loads(line) if re.match(r'\{\s*"', line) else {"prompt": line}
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where} is not valid JSON", cause=str(error)) from None
    if not requests:
        raise RequestError(f"{path} has no prompts", fix="write one on each line")
    return requests


def read_parameters(path: Path, given: dict[str, Any]) -> Parameters:
    """What is stored in a PNG. The files that it was generated from must be `given` again."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            stored = Parameters.model_validate_json(image.info[KEY])
        Options.parse({"prompt": "", "loras": stored.options.get("loras")})
    except (OSError, KeyError, ValueError):
        raise RequestError(
            f"{path} holds no parameters", fix="give a PNG as ait-diffusion wrote it, before any editing"
        ) from None
    if missing := [name for name in stored.needs if name not in given]:
        raise RequestError(
            f"{path} was drawn with a file", fix=f"give it again with --{missing[0].replace('_', '-')}"
        )
    return stored
