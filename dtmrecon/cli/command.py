"""The wrapper shared by the commands: reporting options, error handling and printing."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import click

import dtmrecon
from dtmrecon.cli import options, terminal
from dtmrecon.cli.log_output import print_log_records
from dtmrecon.core.errors import DtmreconError, OptionError


@dataclass(frozen=True)
class CommandOutput:
    """The text that a command prints when it finishes."""

    result_lines: Sequence[str] = ()  # printed on stdout, unless --json replaces them
    summary_lines: Sequence[str] = ()  # printed on stderr, unless --quiet
    has_failures: bool = False  # a partial failure: exit with status 1 after printing


def define_command(
    *examples: str, parameters: Sequence[options.Decorator], uses_jit: bool = False
) -> Callable[[Callable[..., CommandOutput]], click.Command]:
    """Return a decorator that converts a function to a Click command.

    The function receives its `parameters` as keywords, and a new `dtmrecon.Run` as `run`. Its
    docstring is the command's help. The wrapper adds and implements --json, -q and -v.

    Parameters
    ----------
    examples : command lines for the help, without the program name
    parameters : Click argument and option decorators, in the order that help lists them
    uses_jit : whether to print a notice when kernels are compiled
    """

    def decorate(function: Callable[..., CommandOutput]) -> click.Command:
        @functools.wraps(function)
        def execute_command(as_json: bool, quiet: bool, verbose: int, **arguments: Any) -> None:
            with terminal.handle_termination_signals(), translate_errors():
                run = dtmrecon.Run()
                with (
                    terminal.report_progress(quiet=quiet, uses_jit=uses_jit) as print_line,
                    print_log_records(verbose, print_line),
                ):
                    output = function(run=run, **arguments)
            _print_output(output, run, as_json=as_json, quiet=quiet, verbosity=verbose)
            if output.has_failures:
                raise click.exceptions.Exit(1)

        add_parameters = options.combine_decorators(*parameters, options.REPORTING_OPTIONS)
        return click.command(epilog=format_epilog(examples))(add_parameters(execute_command))

    return decorate


def format_epilog(examples: Sequence[str]) -> str:
    """Format the examples section of a command's help."""
    # The backspace character prevents Click from rewrapping the paragraph.
    return "\b\nExamples:\n" + "\n".join(f"  dtmrecon {example}" for example in examples)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert user-correctable errors to Click's: exit status 2 for options, and otherwise 1."""
    try:
        yield
    except OptionError as error:
        raise click.UsageError(str(error), click.get_current_context()) from None
    except (DtmreconError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except MemoryError:
        raise click.ClickException(
            "out of memory; close other programs, lower --resolution, or select a region "
            "with --crop"
        ) from None


def _print_output(
    output: CommandOutput, run: dtmrecon.Run, *, as_json: bool, quiet: bool, verbosity: int
) -> None:
    if as_json:
        click.echo(json.dumps(run.as_dict(), default=_convert_numpy_value))
    else:
        for line in output.result_lines:
            click.echo(line)
    if not quiet:
        for line in output.summary_lines:
            click.echo(line, err=True)
    if verbosity:
        timings = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in run.timings.items())
        click.echo(f"Time: {timings}.", err=True)


def _convert_numpy_value(value: Any) -> Any:
    """Convert a NumPy scalar or array to JSON-serializable built-in types."""
    return value.tolist()
