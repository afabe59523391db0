"""Time each workflow beside diffusers, on seeded inputs, and measure how far the pictures differ.

    python scripts/workflow_check.py --out DIR --bundle BUNDLE [--model CHECKPOINT] image inpaint long lora
    python scripts/workflow_check.py --out DIR sdxl-build sdxl-time

The first four parts use the given bundle. `sdxl-build` writes a seeded SDXL into --work, builds it and
verifies it, and `sdxl-time` times what it left. With no part named, those six run. `controlnet` builds the
bundle's model again with a seeded ControlNet. Each result goes into DIR/FIRST_PART.json at once, so a run
that is cut short keeps what it had. It works offline.
"""

import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import diffusers
import numpy as np
import torch
from PIL import Image
from report import Report
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ait_diffusion.bench.cases import Case
from ait_diffusion.bench.contenders import Diffusers, Ours, Work, median_ms
from ait_diffusion.compile.build import build
from ait_diffusion.compile.layouts import write_seeded, write_seeded_controlnet
from ait_diffusion.compile.progress import Progress
from ait_diffusion.compile.settings import Settings
from ait_diffusion.compile.stock import checkpoint_of, seeded_photo
from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.paths import find_bundle

ROOT = Path(__file__).resolve().parents[1]
LORA_RANK = 32


def difference(first: Image.Image, second: Image.Image) -> float:
    """The mean, in levels of 255."""
    return round(float(np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()), 3)


@dataclass
class Pair:
    """A bundle, and diffusers on the same checkpoint at the same precision."""

    bundle: Bundle
    model: str | None
    steps: int
    rounds: int

    def __post_init__(self) -> None:
        manifest = self.bundle.manifest
        self.device = self.bundle.check_host()
        self.case = Case(manifest.width.native, manifest.height.native, steps=self.steps)
        self.ours = Ours(self.bundle.path, self.device)
        self.checkpoint = checkpoint_of(manifest, self.model)
        self.theirs = Diffusers(self.checkpoint, manifest, self.device, "eager")

    def timed(self, work: Work, calls: int = 1) -> float:
        return round(median_ms(work, self.device, calls, self.rounds), 2)

    def once(self, work: Work) -> float:
        start = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return round((time.perf_counter() - start) * 1e3, 1)

    def draw(self, **options: Any) -> Image.Image:
        return self.ours.pipe(**self.case.options | options, seed=0).images[0]

    def draw_stock(self, task: str = "", **options: Any) -> Image.Image:
        pipe, options = self.theirs.pipe, self.case.options | options
        if task:
            pipe = getattr(diffusers, type(pipe).__name__.replace("Pipeline", f"{task}Pipeline"))(
                **pipe.components, requires_safety_checker=False
            )
            pipe.set_progress_bar_config(disable=True)
        if task == "Img2Img":
            del options["width"], options["height"]
        return pipe(**options, generator=torch.Generator("cpu").manual_seed(0)).images[0]

    def compare(self, ours: Work, theirs: Work) -> dict[str, float]:
        images: list[Image.Image] = []
        first = self.once(lambda: images.append(ours()))
        return {
            "difference": difference(images[0], theirs()),
            "repeat_difference": difference(images[0], ours()),
            "first_call_ms": first,
            "ours_ms": self.timed(ours),
            "diffusers_ms": self.once(theirs),
        }

    def picture(self) -> Image.Image:
        return seeded_photo(self.case.width, self.case.height)


@dataclass
class Check:
    report: Report
    work: Path
    bundle: str | None
    model: str | None
    steps: int
    rounds: int
    narrow: bool
    whole: bool
    library_kernels: bool
    peers: tuple[str, ...]

    @cached_property
    def pair(self) -> Pair:
        pair = Pair(Bundle.open(find_bundle(self.bundle)), self.model, self.steps, self.rounds)
        self.report.add("text", {"case": str(pair.case)} | pair.compare(pair.draw, pair.draw_stock))
        return pair

    def image(self) -> None:
        pair, given = self.pair, {"image": self.pair.picture()}
        self.report.add(
            "image", pair.compare(lambda: pair.draw(**given), lambda: pair.draw_stock("Img2Img", **given))
        )

    def inpaint(self) -> None:
        pair, (width, height) = self.pair, self.pair.picture().size
        given = {"image": pair.picture(), "mask_image": Image.new("L", (width, height))}
        given["mask_image"].paste(255, (width // 4, height // 4, width * 3 // 4, height * 3 // 4))
        self.report.add(
            "inpaint", pair.compare(lambda: pair.draw(**given), lambda: pair.draw_stock("Inpaint", **given))
        )

    def long(self) -> None:
        """Three chunks. diffusers cuts such a prompt, so it is given the chunks' embeddings."""
        pair, chunks = self.pair, [f"{letter} " * 75 for letter in "abc"]

        def stock() -> Image.Image:
            with torch.no_grad():
                embeds = pair.theirs.pipe.encode_prompt(chunks, pair.device, 1, True)
            positive, negative = (each.flatten(0, 1)[None] for each in embeds)
            return pair.draw_stock(prompt=None, prompt_embeds=positive, negative_prompt_embeds=negative)

        self.report.add("long", pair.compare(lambda: pair.draw(prompt="".join(chunks)), stock))

    def lora(self) -> None:
        pair = self.pair
        ours, stock = pair.ours.pipe, pair.theirs.pipe
        files = [write_lora(stock, self.work / f"lora-{seed}.safetensors", seed) for seed in range(2)]
        plain = pair.draw()
        result: dict[str, Any] = {"file_mb": round(files[0].stat().st_size / 1e6, 1), "rank": LORA_RANK}
        result["first_swap_ms"] = pair.once(lambda: ours.set_loras({files[0]: 1}))
        changed = pair.draw()
        result["swap_ms"] = pair.timed(lambda: ours.set_loras({files[1]: 1}))
        result["swap_two_ms"] = pair.timed(lambda: ours.set_loras(dict.fromkeys(files, 0.5)))
        result["remove_ms"] = pair.once(lambda: ours.set_loras({}))
        result |= {"change": difference(changed, plain), "restored_exactly": pair.draw() == plain}
        self.report.add("lora", result)
        # The first load pays for importing peft.
        stock.load_lora_weights(files[1])
        stock.unload_lora_weights()
        result["diffusers_swap_ms"] = pair.once(
            lambda: (stock.load_lora_weights(files[0]), stock.fuse_lora())
        )
        result["difference"] = difference(changed, pair.draw_stock())
        stock.unfuse_lora()
        stock.unload_lora_weights()
        self.report.add("lora", result)
        if not result["change"] or not result["restored_exactly"]:
            raise AssertionError("the LoRA did not change the image and change it back")

    def controlnet(self) -> None:
        model, folder = self.pair.checkpoint.source, self.work / "controlnet"
        write_seeded_controlnet("sd-v1-5", folder, narrow=self.narrow, dtype=torch.float16)
        side = (self.pair.case.width,) * 2
        bundle = self._build("controlnet", model, side, controlnet=str(folder))
        pair, picture = Pair(bundle, None, self.steps, self.rounds), self.pair.picture()
        self.report.add(
            "controlnet",
            pair.compare(lambda: pair.draw(control_image=picture), lambda: pair.draw_stock(image=picture)),
        )

    def _build(self, name: str, model: str, side: tuple[int, ...], **settings: Any) -> Bundle:
        start = time.monotonic()
        if not self.whole:
            settings |= {"width": side, "height": side, "batch_size": 1, "vae_encoder": False}
        settings |= {"library_kernels": self.library_kernels, "safety_checker": False}
        with Progress() as progress:
            bundle = build(Settings(model, self.work / f"{name}-bundle", "inductor", **settings), progress)
        modules = {
            module: spec.model_dump(include={"kernels", "rewrites", "verified"})
            for module, spec in bundle.manifest.modules.items()
        }
        self.report.add(f"{name}_build", {"seconds": round(time.monotonic() - start), "modules": modules})
        return bundle

    def sdxl_build(self) -> None:
        start = time.monotonic()
        if not (model := self.work / "sdxl").exists():
            partial = Path(tempfile.mkdtemp(dir=self.work)) / model.name
            write_seeded("sdxl", partial, narrow=self.narrow, dtype=torch.float16).rename(model)
            self.report.add("sdxl_write_s", round(time.monotonic() - start))
        self._build("sdxl", str(model), (128, 128) if self.narrow else (1024, 1024))

    def sdxl_time(self) -> None:
        pair = Pair(Bundle.open(self.work / "sdxl-bundle"), None, min(self.steps, 20), self.rounds)
        calls = 10 if pair.device.type == "cuda" else 1
        _, step, decode = pair.ours.parts(pair.case)
        result = {"case": str(pair.case), "step_ms": pair.timed(step, calls), "decode_ms": pair.timed(decode)}
        self.report.add("sdxl", result)
        self.report.add("sdxl_eager_step_ms", pair.timed(pair.theirs.parts(pair.case)[1], calls))
        self.report.add("sdxl_text", pair.compare(pair.draw, pair.draw_stock))
        for peer in self.peers:
            step = Diffusers(pair.checkpoint, pair.bundle.manifest, pair.device, peer).parts(pair.case)[1]
            self.report.add(f"sdxl_{peer}_step_ms", pair.timed(step, calls))


def write_lora(stock: Any, path: Path, seed: int) -> Path:
    """What kohya trains in a UNet by default: every product of its transformer blocks."""
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, torch.Tensor] = {}
    for name, layer in stock.unet.named_modules():
        if "attentions" in name and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            key, (rows, columns, *taps) = f"lora_unet_{name.replace('.', '_')}", layer.weight.shape
            up = torch.randn(rows, LORA_RANK, *taps, generator=generator) * 0.1
            down = torch.randn(LORA_RANK, columns, *taps, generator=generator) * columns**-0.5
            tensors |= {f"{key}.lora_up.weight": up.half(), f"{key}.lora_down.weight": down.half()}
            tensors[f"{key}.alpha"] = torch.tensor(LORA_RANK / 2).half()
    save_file(tensors, path)
    return path


PARTS = ("image", "inpaint", "long", "lora", "sdxl-build", "sdxl-time")
FOLDER = click.Path(path_type=Path, resolve_path=True)


@click.command(help=__doc__)
@click.option("--out", required=True, type=FOLDER, help="For the results.")
@click.option("--work", type=FOLDER, default=ROOT / "build/gpu-check", help="For LoRAs and SDXL (14 GB).")
@click.option("--bundle", help="An SD 1.5 bundle.")
@click.option("--model", help="Its checkpoint.  [default: the one it was built from]")
@click.option("--steps", default=50, show_default=True, help="SDXL takes at most 20.")
@click.option("--rounds", default=3, show_default=True, help="Timings of ours to take the median of.")
@click.option(
    "--peer", "peers", multiple=True, type=click.Choice(["compile", "max-autotune"]), help="For SDXL."
)
@click.option("--whole", is_flag=True, help="Build as by default, not for one image of the native size.")
@click.option("--library-kernels", is_flag=True, help="Build without tuning.")
@click.option("--narrow", is_flag=True, help="Rehearse with miniature models.")
@click.argument("parts", nargs=-1, type=click.Choice([*PARTS, "controlnet"]))
def main(out: Path, parts: tuple[str, ...], **options: Any) -> None:
    options["work"].mkdir(parents=True, exist_ok=True)
    parts = parts or PARTS
    check = Check(Report(out / f"{parts[0]}.json"), **options)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    check.report.add(
        "machine", {"device": device, "torch": torch.__version__, "diffusers": diffusers.__version__}
    )
    failed = False
    for part in parts:
        try:
            getattr(check, part.replace("-", "_"))()
        except Exception:
            failed = True
            check.report.add(f"{part} failed", traceback.format_exc())
    sys.exit(failed)


if __name__ == "__main__":
    main()
