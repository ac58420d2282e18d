"""Thin commands over the Python API. Each imports what it needs, so that `--help` is quick."""

import io
import signal
import sys
from contextlib import suppress

import typer

import shiftbench
from shiftbench.cli import (
    data,
    initialising,
    listing,
    publishing,
    reporting,
    reproducing,
    running,
    showing,
    tuning,
)
from shiftbench.errors import InputError, check_utf8, escape_non_utf8, find_symlink_loop

app = typer.Typer(
    help="Benchmarks for image models that adapt while their input drifts.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(running.run, running.check, reporting.report, running.train, reproducing.reproduce),
    *(tuning.tune, showing.show, initialising.init, data.data),
    *(publishing.publish, publishing.verify),
):
    app.command()(command)
app.command("list")(listing.list_names)


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        print(shiftbench.__version__)
        raise typer.Exit


def main() -> None:
    """Exit with 0 on success, 1 if a run or check failed, and 2 for bad input."""
    # So that `kill` stops the workers and removes scratch files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output is otherwise held in a buffer until the command ends.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        for argument in sys.argv[1:]:
            check_utf8(argument, "argument")
            if loop_error := find_symlink_loop(argument):
                raise loop_error
        app(prog_name="shiftbench")
    except Exception as error:
        if (message := _describe_error(error)) is None:
            raise
        with suppress(OSError):  # Standard error may be on the disk that is full.
            print(f"Error: {escape_non_utf8(message)}", file=sys.stderr)
        sys.exit(2)


def _describe_error(error: Exception) -> str | None:
    """Return the message for bad input or a file system condition, and None for a bug."""
    from shiftbench.files import describe_file_error

    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":
        context = error.object[max(error.start - 60, 0) : error.end + 20]
        return f"A file name is not valid UTF-8, in '{' '.join(context.split())}'. Rename it."
    if problem := describe_file_error(error):
        path = getattr(error, "filename", None)
        return f"Cannot access {path}: {problem}" if path else f"Cannot write: {problem}"
    return None
