"""The requests that `generate` reads from a file of prompts, or from an image that it wrote."""

import json
import re
from pathlib import Path
from typing import Any

from PIL import Image

from ait_diffusion.runtime.adapters.lora_tags import escape_lora_tags
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import FILE_OPTIONS, PROMPT_OPTIONS, Options
from ait_diffusion.runtime.parameters import KEY, Parameters
from ait_diffusion.runtime.sampling.emphasis import escape_weights

NOT_PLAIN_TEXT = (".csv", ".tsv", ".rtf", ".yaml", ".yml")  # Their markup would go into the prompts.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")  # In these, a line that is not JSON is a slip, not a prompt.
HOW_TO_WRITE = "write a prompt or a JSON object on each line, or one JSON array of them"
# Prompts can start with brackets too, as "[cat:dog:0.5]" and "{red|blue} hat" do, but no quote follows.
_JSON_LINE = re.compile(r"""[{\[]\s*(["'“‘]|\{\s*["'“‘])|[{}\[\]]{1,2},?$|```""")  # noqa: RUF001
_JSON_DOCUMENT = re.compile(r"""\s*(\[\s*(["'\]]|\{\s*["'])|[{\[] *\n)""")


def read_prompts(path: Path) -> dict[str, dict[str, Any]]:
    """Each request's options, by where it stands: a line that is not blank, or an item of a JSON document."""
    if path.suffix.lower() in NOT_PLAIN_TEXT:
        raise RequestError(f"{path} is a table or a document, not plain text", fix=HOW_TO_WRITE)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text (byte {error.start})", fix="save it as UTF-8") from None
    if "\0" in text:
        raise RequestError(f"{path} is not UTF-8 text", fix="save it as UTF-8")
    if _JSON_DOCUMENT.match(text):
        document = _parse_json(str(path), text)
        items = document if isinstance(document, list) else [document]
        requests = {f"{path}, item {number}": item for number, item in enumerate(items, 1)}
    else:
        lines = {f"{path}, line {number}": line.strip() for number, line in enumerate(text.split("\n"), 1)}
        is_json = path.suffix.lower() in JSON_SUFFIXES
        requests = {
            where: _parse_json(where, line) if is_json or _JSON_LINE.match(line) else line
            for where, line in lines.items()
            if line
        }
    if not requests:
        raise RequestError(f"{path} has no prompts", fix=HOW_TO_WRITE)
    for where, request in requests.items():
        if not isinstance(request, str | dict):
            raise RequestError(f"{where} is neither a prompt nor an object of options", fix=HOW_TO_WRITE)
    return {where: {"prompt": item} if isinstance(item, str) else item for where, item in requests.items()}


def _parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not valid JSON", cause=str(error), fix=HOW_TO_WRITE) from None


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
    if isinstance(prompt := stored.options.get("prompt"), str):  # Release 0.1.0 took a LoRA's tag for text.
        stored.options["prompt"] = prompt if stored.has_weights else escape_lora_tags(prompt)
    for name in () if stored.has_weights else PROMPT_OPTIONS:
        if isinstance(text := stored.options.get(name), str):
            stored.options[name] = escape_weights(text)
    if missing := [name for name in stored.needs if name not in given]:
        if missing[0] not in Options.model_fields:
            raise RequestError(
                f"{path} was drawn with a program's own {missing[0]}", fix="run that program again"
            )
        kind = "a file" if missing[0] in FILE_OPTIONS else f"a program's own {missing[0]}"
        raise RequestError(
            f"{path} was drawn with {kind}", fix=f"give it again with --{missing[0].replace('_', '-')}"
        )
    return stored
