"""A bundle beside the diffusers pipelines that it must match, and the files that users bring."""

import io
from functools import cached_property
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from ait_diffusion.compile.checkpoint.seeded import write_seeded, write_seeded_controlnet
from tests.support.eager import build_eager, load_eager
from tests.support.reference import MORE_SCHEDULERS, SCHEDULERS, distance

SMALL = dict(seed=7, num_inference_steps=4, width=64, height=48)
CLOSE = 0.05  # In levels of 255.
LONG = "a lighthouse on a rock in a storm, " * 4  # 108 tokens: a narrow tokenizer has one for each letter.


def photo(seed=0, size=(64, 48)):
    values = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(values).resize(size, Image.Resampling.BICUBIC)


def mask(size=(64, 48)):
    picture = Image.new("L", size)
    picture.paste(255, (size[0] // 5, size[1] // 7, size[0] * 2 // 3, size[1] * 3 // 4))
    return picture


def encoded(picture, kind="PNG", **settings):
    picture.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


class Model:
    """A narrow checkpoint of one architecture. `pipe` runs its bundle, eagerly unless it is replaced."""

    def __init__(self, architecture, folder, controlnet=False):
        self.folder = folder
        self.checkpoint = write_seeded(architecture, folder / architecture, narrow=True)
        self.controlnet = (
            str(write_seeded_controlnet(architecture, folder / "cn", narrow=True)) if controlnet else None
        )

    @cached_property
    def bundle(self):
        return build_eager(self.checkpoint, self.folder / "bundle", controlnet=self.controlnet)

    @cached_property
    def pipe(self):
        return load_eager(self.bundle)

    @cached_property
    def reference(self):
        return self.load_reference()

    def load_reference(self):
        reference = diffusers.DiffusionPipeline.from_pretrained(self.checkpoint)
        if (
            "XL" not in type(reference).__name__
        ):  # diffusers' clip_skip looks where transformers 4 kept the norm.
            vars(reference.text_encoder)["text_model"] = SimpleNamespace(**reference.text_encoder._modules)
        return reference

    def generate(self, prompt="a cat", **options):
        return self.pipe(prompt, output_type="np", **SMALL | options).images

    def expected(self, prompt="a cat", reference=None, **options):
        """What diffusers' pipeline for the task generates."""
        reference, options = reference or self.reference, SMALL | options
        task = "Inpaint" if "mask_image" in options else "Img2Img" if "image" in options else ""
        family = type(reference).__name__.replace("Inpaint", "").removesuffix("Pipeline")
        name, settings = (SCHEDULERS | MORE_SCHEDULERS)[options.pop("scheduler", None)]
        kind = getattr(diffusers, name) if name else type(reference.scheduler)
        parts = reference.components | {"scheduler": kind.from_config(reference.scheduler.config, **settings)}
        parts |= {} if "XL" in family else {"requires_safety_checker": False}
        if "control_image" in options:
            family += "ControlNet"
            parts["controlnet"] = diffusers.ControlNetModel.from_pretrained(self.controlnet)
            options |= {} if task else {"image": options.pop("control_image")}
        elif task == "Img2Img":
            del options["width"], options["height"]
        pipe = getattr(diffusers, f"{family}{task}Pipeline")(**parts)
        pipe.set_progress_bar_config(disable=True)
        generator = torch.Generator("cpu").manual_seed(options.pop("seed"))
        return pipe(prompt, generator=generator, output_type="np", **options).images

    def assert_matches(self, prompt="a cat", reference=None, **options):
        image = self.generate(prompt, **options)
        assert distance(image, self.expected(prompt, reference, **options)) < CLOSE
        return image

    def chunked(self, text, chunks):
        """diffusers' embeddings of `text`, 75 letters at a time, as arguments."""
        ids = self.reference.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        texts, pooled = [], {}
        for suffix in ("", "_2") if "text_encoder_2" in self.reference.components else ("",):
            tokenizer, encoder = (
                getattr(self.reference, name + suffix) for name in ("tokenizer", "text_encoder")
            )
            rows = [
                [tokenizer.bos_token_id, *ids[75 * i : 75 * i + 75], tokenizer.eos_token_id]
                for i in range(chunks)
            ]
            rows = [row + [tokenizer.pad_token_id] * (77 - len(row)) for row in rows]
            with torch.no_grad():
                output = encoder(torch.tensor(rows), output_hidden_states=True)
            texts.append(
                output.hidden_states[-2] if "text_encoder_2" in self.reference.components else output[0]
            )
            pooled = {"pooled_prompt_embeds": output[0][:1]} if suffix else {}
        return {"prompt_embeds": torch.cat(texts, -1).flatten(0, 1)[None]} | pooled

    def long_arguments(self, prompt, negative, chunks):
        return self.chunked(prompt, chunks) | {
            f"negative_{name}": value for name, value in self.chunked(negative, chunks).items()
        }

    def lora(self, seed, rank=3):
        """{(part, layer): (up, down)} for every linear and convolution layer of the UNet and the encoders."""
        generator, layers = torch.Generator().manual_seed(seed), {}
        for part in ("unet", "text_encoder", "text_encoder_2"):
            for name, layer in self.reference.components.get(part, torch.nn.Module()).named_modules():
                if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                    rows, *columns = layer.weight.shape
                    up = torch.randn(rows, rank, *[1] * (len(columns) - 1), generator=generator) * 0.2
                    down = torch.randn(rank, *columns, generator=generator) * np.prod(columns) ** -0.5
                    layers[part, name] = up, down
        return layers

    def merged(self, *loras):
        """the reference pipeline with each (layers, scale) added to its weights."""
        reference = self.load_reference()
        for layers, scale in loras:
            for (part, name), (up, down) in layers.items():
                weight = getattr(reference, part).get_submodule(name).weight.data
                weight += scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
        return reference


def save_kohya(layers, path, alpha=None, rename=None):
    has_two = any(part == "text_encoder_2" for part, _ in layers)
    prefixes = {"unet": "unet", "text_encoder": "te1" if has_two else "te", "text_encoder_2": "te2"}
    tensors = {}
    for (part, name), (up, down) in layers.items():
        name = (rename or {}).get(name, name)
        name = f"text_model.{name}" if name.startswith("encoder.") else name
        key = f"lora_{prefixes[part]}_{name.replace('.', '_')}"
        tensors |= {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down}
        tensors[f"{key}.alpha"] = torch.tensor(float(alpha or len(down)))
    save_file(tensors, path)
    return path
