"""Changes to the files of checkpoints and bundles."""

import json

from safetensors.torch import load_file, save_file

from ait_diffusion.runtime.bundle.bundle import describe_file, describe_files


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def edit_weights(path, change):
    """Call `change(name, tensor)` on each tensor. In a bundle, the manifest is kept true."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        change(name, tensor)
    save_file(tensors, path, {"format": "pt"})
    for folder in path.parents[:2]:
        if (folder / "manifest.json").exists():
            entry = {path.relative_to(folder).as_posix(): describe_file(path).model_dump()}
            edit_json(folder / "manifest.json", lambda fields, entry=entry: fields["files"].update(entry))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def snapshot(folder):
    """The size and hash of every file under `folder`, hidden ones included."""
    return describe_files(folder, [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()])
