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
        click.option(
            "--key",
            multiple=True,
            metavar="COLUMN...",
            help="The unique column, or columns, by which a database's rows are fetched.",
        ),
        click.option(
            "--query", metavar="SQL", help="The table of a database to read, or a SELECT statement."
        ),
        click.option(
            "--group",
            metavar="NAME",
            help="The HDF5 group that holds the fields. It may have wildcards.",
        ),
        click.option(
            "--fields",
            multiple=True,
            metavar="NAME...",
            help="The datasets or columns to load. By default, they are guessed.",
        ),
    ):
        command = option(command)
    return command


@commands.command()
@click.argument("data")
@_about_the_data
def inspect(data: str, **choice: Any) -> None:
    """Describe DATA, and print the Python code that loads it.

    The command lists what DATA holds, and says what will be slow and how to make it faster.

    DATA is an HDF5, SQLite, CSV, Parquet, Arrow or video file, a folder of Parquet or Arrow files,
    or a database's URL. A pattern in quotes, such as "scans/*.h5", stands for several files. DATA
    is opened read-only.

    HDF5 and Parquet files may be URLs, such as s3://bucket/data.h5. The credentials and the
    endpoint for those come from the environment.
    """
    from .inspect.command import show, survey
    from .inspect.recipe import Choice

    show(survey(data, Choice(**choice), listing=True))


@commands.command()
@click.argument("data", required=False)
@_about_the_data
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=64,
    show_default=True,
    metavar="N",
    help="The number of samples per batch.",
)
@click.option(
    "--step-ms",
    type=_Finite(0, 60_000),
    metavar="MS",
    help="Sleep for this many milliseconds after each batch, in place of a training step.",
)
@click.option("--normalize", is_flag=True, help="Normalize the first field to float32.")
@click.option(
    "--seconds",
    type=_Finite(0, 86_400, min_open=True),
    default=5,
    show_default=True,
    metavar="S",
    help="Time the two loaders for this many seconds in total.",
)
@click.option(
    "--memory-limit",
    default="2GiB",
    show_default=True,
    metavar="SIZE",
    help="The memory that DaliLoader may use for reading ahead and shuffling, such as 500MB.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--plot",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Save a chart and a timeline as PNG, SVG, PDF or JPEG. This needs the extra 'plot'.",
)
def bench(**options: Any) -> None:
    """Compare the speed of DaliLoader and torch's DataLoader on DATA.

    The command tries several ways to set up a DataLoader, and times the fastest. Both loaders give
    shuffled batches, on the GPU if there is one.

    DATA is the same as for "dali-adapt inspect". Without DATA, the command writes 270 MB of random
    images to a temporary folder, and times loading and normalizing those.
    """
    from . import bench
    from .inspect.recipe import Choice

    choice = Choice(**{name: options.pop(name) for name in Choice._fields})
    bench.bench(bench.BenchOptions(choice=choice, **options))


@commands.command()
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="Check only the CPU or only the GPUs. By default, both are checked.",
)
def doctor(device: str | None) -> None:
    """Check that the installation gives correct batches.

    The command lists the versions of the packages and the GPUs. It then compares every transform
    with NumPy on each backend and device, and exits with status 1 if a check fails. Put its output
    in a bug report.
    """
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
        yield argument
        previous = argument


def _fail(message: str, code: int) -> NoReturn:
    # It may repeat an argument that was in the wrong place.
    message = without_passwords(without_queries(message))
    click.echo(f"dali-adapt: {one_line(message)}", err=True)
    sys.exit(code)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, LoaderWarning):  # those of other libraries are for their programmers
        click.echo(f"dali-adapt: warning: {one_line(str(message))}", err=True)
