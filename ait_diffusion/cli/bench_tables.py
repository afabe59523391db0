"""What `bench` prints without `--json`. Each row is printed as soon as it is measured."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import click

COMPARISON = ("CLIP ms", "step ms", "VAE ms", "call ms", "first s", "memory GB", "difference")
SERVER = ("API ms", "server ms", "API img/s", "srv img/s", "p50 ms", "p99 ms", "difference")


def _headings(names: Iterable[str]) -> str:
    return "".join(f"{name:>11}" for name in names)


def _numbers(values: Iterable[float | None]) -> str:
    return "".join(f"{value:11.2f}" for value in values if value is not None)


def print_comparison(rows: Iterable[Any]) -> None:
    last_case = None
    for row in rows:
        case, name, *values = astuple(row)
        if case != last_case:
            headings = COMPARISON if row.lora_swap_ms is None else (*COMPARISON, "swap ms")
            click.echo(f"\n{case:52}{_headings(headings)}")
        click.echo(f"  {name:50}{_numbers(values)}")
        last_case = case


def print_server(rows: Iterable[Any]) -> None:
    click.echo(f"\n{'':52}{_headings(SERVER)}")
    for case, *values in map(astuple, rows):
        click.echo(f"{case:52}{_numbers(values)}")


def print_profile(lines: Iterable[Any]) -> None:
    click.echo(f"\n{'':77}{'launches':>9}{'time us':>9}{'floor us':>9}")
    for line in lines:
        floor = "" if line.floor_us is None else f"{line.floor_us:.0f}"
        click.echo(f"{line.module:5} {line.kernel:71}{line.launches:9.0f}{line.time_us:9.0f}{floor:>9}")


def print_op_counts(counts: Iterable[Any]) -> None:
    click.echo(f"{'':14}{'ops':>6}{'GFLOP':>8}{'MB in fp16':>12}")
    for count in counts:
        click.echo(f"{count.module:6}{count.stage:8}{count.ops:6}{count.gflop:8.0f}{count.fp16_mb:12.0f}")
