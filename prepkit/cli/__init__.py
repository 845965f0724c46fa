"""The `prepkit` command. Its modules parse and print, and import torch only when they need it."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Literal

from cyclopts import App, CycloptsError, Parameter

from prepkit.cli import admin, export, outputs, report, runs, start
from prepkit.cli.terminal import INTERRUPTED, Handler, warn
from prepkit.errors import PrepkitError, explain

app = App(
    name="prepkit",
    help="Turn datasets × tokenizers into training-ready tensors, on Slurm or on this machine.",
    help_format="plaintext",
    help_epilogue="Exit status: 0 done, 1 work failed, 2 bad input. --debug shows tracebacks.",
    version=lambda: version("prepkit"),
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that completes commands and flags in a shell.

    Example: prepkit completion bash > ~/.local/share/bash-completion/completions/prepkit

    Args:
        shell: The shell to print it for.
    """
    print(app.generate_completion(shell=shell))


_COMMANDS: list[Callable[..., int | None]] = [
    *(start.submit, start.run, runs.status, runs.logs, start.retry, runs.cancel, runs.runs),
    *(outputs.preview, outputs.inspect, outputs.dropped, report.report),
    *(outputs.check, export.export),
    *(admin.list_, admin.fetch),
    *(admin.doctor, admin.clean, admin.sbatch, admin.plan, admin.work, completion),
]
for order, command in enumerate(_COMMANDS):
    app.command(command, sort_key=order)


def _dashed(token: str) -> str:
    """--seq_len is --seq-len."""
    return re.sub(r"^--[a-z0-9_-]+", lambda flag: flag[0].replace("_", "-"), token)


def main(argv: list[str] | None = None) -> int:
    tokens = [_dashed(token) for token in (sys.argv[1:] if argv is None else argv)]
    debug = "--debug" in tokens
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text, in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("prepkit")
    log.handlers, log.propagate = [Handler()], False
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        tokens = [token for token in tokens if token != "--debug"]
        return app(tokens, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        warn(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        warn("Interrupted. Finished parts are kept, and the same command goes on from them.")
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if debug:
            raise
        is_expected = isinstance(error, PrepkitError | OSError)
        warn(f"Error: {explain(error)}{'' if is_expected else ' (--debug shows the traceback)'}")
        return error.exit_status if isinstance(error, PrepkitError) else 1
