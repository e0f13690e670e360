"""The commands and their options. Each imports what it needs when it runs."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from .. import __version__
from ..errors import LoaderWarning, without_passwords
from ..storage.urls import without_queries
from .terminal import one_line, stop_at_once_on_signals

_LISTS = ("--fields", "--key")


class _Finite(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="dali-adapt")
def commands() -> None:
    """Look at your data, time the loader on it, and check the installation."""


def _about_the_data(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--key", multiple=True, metavar="COLUMN...", help="A query's unique key."),
        click.option("--query", metavar="SQL", help="A database's table, or a SELECT."),
        click.option("--group", help="The HDF5 group of the fields; it may hold wildcards."),
        click.option(
            "--fields", multiple=True, metavar="NAME...", help="What to load. Default: a guess."
        ),
    ):
        command = option(command)
    return command


@commands.command()
@click.argument("data")
@_about_the_data
def inspect(data: str, **choice: Any) -> None:
    """Show what DATA holds, what will be slow, and the Python that loads it.

    DATA is an HDF5 file or a pattern of them, a SQLite file, a database's URL, or a CSV, Parquet
    or Arrow file, folder or pattern. It is opened read-only. HDF5 and Parquet files may be URLs,
    such as s3://bucket/data.h5, whose credentials and endpoint come from the environment.
    """
    from .inspect.command import show, survey
    from .inspect.recipe import Choice

    show(survey(data, Choice(**choice), listing=True))


@commands.command()
@click.argument("data", required=False)
@_about_the_data
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True, metavar="N")
@click.option(
    "--step-ms", type=_Finite(0, 60_000), metavar="MS", help="Pretend that a step takes so long."
)
@click.option("--normalize", is_flag=True, help="Normalize the first field to float32.")
@click.option(
    "--seconds",
    type=_Finite(0, 86_400, min_open=True),
    default=5,
    show_default=True,
    metavar="S",
    help="How long both loaders are timed for.",
)
@click.option("--memory-limit", default="2GiB", show_default=True, metavar="SIZE")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--plot", type=click.Path(path_type=Path), metavar="FILE", help="Save a chart and a timeline."
)
def bench(**options: Any) -> None:
    """Time DaliLoader beside the best DataLoader on DATA, or on scans that it makes."""
    from . import bench
    from .inspect.recipe import Choice

    choice = Choice(*map(options.pop, Choice._fields))
    bench.bench(bench.BenchOptions(choice=choice, **options))


@commands.command()
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Check only this one. Default: both."
)
def doctor(device: str | None) -> None:
    """List versions and GPUs, and check every transform on each backend and device."""
    from .doctor import examine

    if failed := examine(device):
        raise click.ClickException(f"{failed} check(s) failed. Put this output in a bug report.")


def main() -> NoReturn:
    stop_at_once_on_signals()
    warnings.showwarning = _show_warning
    try:
        commands.main(
            list(_one_by_one(sys.argv[1:])), prog_name="dali-adapt", standalone_mode=False
        )
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (OSError, ValueError, ImportError) as error:
        _fail(str(error), 1)
    except Exception as error:
        _fail(f"{type(error).__name__}: {error}", 1)
    sys.exit(0)


def _one_by_one(arguments: list[str]) -> Iterator[str]:
    """``--fields x y`` as ``--fields x --fields y``, which is how click takes a list."""
    listing, previous = None, None
    for argument in arguments:
        if argument.startswith("-") and not argument[1:].isdecimal():
            listing = next((name for name in _LISTS if name == argument.partition("=")[0]), None)
        elif listing and previous != listing:
            yield listing
        yield (previous := argument)


def _fail(message: str, code: int) -> NoReturn:
    # It may repeat an argument that was in the wrong place.
    message = without_passwords(without_queries(message))
    click.echo(f"dali-adapt: {one_line(message)}", err=True)
    sys.exit(code)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, LoaderWarning):  # those of other libraries are for their programmers
        click.echo(f"dali-adapt: warning: {one_line(str(message))}", err=True)
