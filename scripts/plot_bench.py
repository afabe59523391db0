"""Draw the output of `ait-diffusion bench --json`. It needs the extra `plots`.

python scripts/plot_bench.py bench.json docs/performance.png
"""

import json
from pathlib import Path

import click
from matplotlib.figure import Figure

PANELS = {"step_ms": "UNet step", "vae_ms": "VAE decode", "call_ms": "Whole call"}


@click.command(help=__doc__)
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.argument("picture", type=click.Path(path_type=Path))
def main(results: Path, picture: Path) -> None:
    report = json.loads(results.read_bytes())
    case, machine = report["rows"][0]["case"], report["machine"]
    rows = [row for row in reversed(report["rows"]) if row["case"] == case]
    names = [row["contender"] for row in rows]
    figure = Figure(figsize=(10, 1.2 + 0.4 * len(rows)), layout="constrained")
    figure.suptitle(f"{case} ({machine['device']}, {machine['cores']} cores); shorter is better")
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
        colours = ["tab:blue" if name.startswith("ours") else "silver" for name in names]
        bars = axes.barh(names, [row[key] for row in rows], color=colours)
        axes.bar_label(bars, fmt=lambda ms: f"{ms:,.0f}" if ms > 100 else f"{ms:.1f}", padding=3)
        axes.set(title=f"{title}, ms", xticks=[], xmargin=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(picture)


if __name__ == "__main__":
    main()
