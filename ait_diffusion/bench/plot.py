"""A bar chart of a comparison. It needs the extra `plots`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ait_diffusion.bench.cases import Row

PANELS = {"step_ms": "UNet step", "vae_ms": "VAE decode", "call_ms": "Whole call"}


def plot(all_rows: Sequence[Row], machine: Mapping[str, str], path: Path) -> None:
    """Of the first case."""
    case = all_rows[0].case
    rows = [row for row in reversed(all_rows) if row.case == case]
    names = [row.contender for row in rows]
    colours = ["tab:blue" if name.startswith("ours") else "silver" for name in names]
    figure = Figure(figsize=(10, 1.2 + 0.4 * len(rows)), layout="constrained")
    figure.suptitle(f"{case} ({machine['device']}, {machine['cores']} cores); shorter is better")
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
        bars = axes.barh(names, [getattr(row, key) for row in rows], color=colours)
        axes.bar_label(bars, fmt=lambda ms: f"{ms:,.0f}" if ms > 100 else f"{ms:.1f}", padding=3)
        axes.set(title=f"{title}, ms", xticks=[], xmargin=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
