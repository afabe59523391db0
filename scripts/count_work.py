"""Count the work of a UNet step and a VAE decode, before and after the rewrites. It needs no GPU.

python scripts/count_work.py --model sd-v1-5
"""

import click
import torch

from ait_diffusion.compile.checkpoint import resolve
from ait_diffusion.compile.components import Unet, Vae
from ait_diffusion.compile.graph.sites import find_sites
from ait_diffusion.compile.settings import Settings, make_target


@click.command(help=__doc__)
@click.option("--model", required=True)
def main(model: str) -> None:
    checkpoint = resolve(model, safety_checker=False)
    target = make_target(Settings(model, device="cpu"), checkpoint, "inductor")
    half = torch.float16.itemsize / target.dtype.itemsize
    print(f"{'':18}{'ops':>6}{'GFLOP':>8}{'MB in fp16':>12}")
    for component in (Unet(checkpoint, target), Vae(checkpoint, target)):
        # The stock module runs everything once for each half of guidance.
        stock = component.native_dims() | {"images": 2}
        for stage, program, dims in (
            ("before", component.lifted(), stock),
            ("after", component.programs()[component.name], component.native_dims()),
        ):
            sites = find_sites(program, component.interface(component.name, program), dims)
            ops, flop, size = (
                sum(len(site.nodes) * amount(site) for site in sites)
                for amount in (lambda _: 1, lambda site: site.flop(), lambda site: site.bytes())
            )
            print(f"{component.title:10}{stage:8}{ops:6}{flop / 1e9:8.0f}{size * half / 1e6:12.0f}")


if __name__ == "__main__":
    main()
