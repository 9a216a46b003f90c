"""The `oce` command. It loads only what the chosen command needs, so that it starts quickly."""

import gc
import importlib
import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

_COMMANDS = {
    "solve": (
        "planning",
        "Find the optimal values and policy, or the best mean under a constraint.",
    ),
    "frontier": (
        "planning",
        "Find the best mean at each level of safety, and place policies beside it.",
    ),
    "evaluate": (
        "planning",
        "Find the exact values of a policy, or bound them from a log or by simulation.\n\n"
        "A Stable-Baselines3 zip can run code when it is opened.",
    ),
    "learn": (
        "learning",
        "Learn from samples or a log, then evaluate the result in the true model.",
    ),
    "compare": (
        "planning",
        "Compare policies with the optimum as aversion to risk grows, and by their total return.",
    ),
    "bounds": (
        "reference",
        "Show how many samples are enough and how many are needed, or what a budget buys.",
    ),
    "study": ("studies", "Run a study, and write its tables and figures."),
    "benchmark": ("studies", "Rank your agents among the published baselines."),
    "envs": (
        "reference",
        "List our environments. Any other with a table, such as FrozenLake-v1, works too.",
    ),
}
"""Each command's module, in which it is the function `NAME_command`, and its help."""


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"oce-envs {metadata.version('oce-envs')}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Solve, evaluate and learn tabular MDPs under nested or static risk."""


def _app(words: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_common_options)
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, (module, summary) in _COMMANDS.items():
        if name == chosen:
            from oce_lab.cli.output import with_progress

            command = getattr(importlib.import_module(f"{__name__}.{module}"), f"{name}_command")
            app.command(name, help=summary)(with_progress(command))
        else:
            app.command(name, help=summary)(lambda: None)  # It is only listed.
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Bad input ends with one line on standard error."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For labels that its encoding lacks.
    try:
        app = _app(words)
        if arguments is None:  # The process is ours, and what its libraries load lasts to the end.
            gc.freeze()
            gc.set_threshold(*gc.get_threshold()[:2], 200)
        return int(app(words, prog_name="oce", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message, status = error.format_message(), 2
    except (ValueError, OSError) as error:
        message, status = str(error), 1
    print("error:", " ".join(message.split()), file=sys.stderr)
    return status
