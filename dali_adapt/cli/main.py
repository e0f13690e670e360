"""The commands and their options. Each imports what it needs when it runs."""

from __future__ import annotations

import sys
import warnings
from typing import Any, NoReturn

import click

from .. import __version__
from .interrupts import stop_at_once_on_signals
from .terminal import one_line


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="dali-adapt")
def commands() -> None:
    """Look at your data, time the loader on it, and check the installation."""


@commands.command()
def doctor() -> None:
    """List versions and GPUs, and check every transform on each backend and device."""
    from .doctor import examine

    if failed := examine():
        raise click.ClickException(f"{failed} check(s) failed. Put this output in a bug report.")


def main() -> NoReturn:
    stop_at_once_on_signals()
    warnings.showwarning = _show_warning
    try:
        commands.main(prog_name="dali-adapt", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (OSError, ValueError, ImportError) as error:
        _fail(str(error), 1)
    except Exception as error:
        _fail(f"{type(error).__name__}: {error}", 1)
    sys.exit(0)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"dali-adapt: {one_line(message)}", err=True)
    sys.exit(code)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"dali-adapt: warning: {one_line(str(message))}", err=True)
