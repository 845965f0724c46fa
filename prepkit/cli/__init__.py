"""The `prepkit` command. Its modules parse and print, and import torch only when they need it."""

import gc
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Literal

from cyclopts import App, CycloptsError, Parameter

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


# In the order of the help. A command's module is imported only when it is needed.
_COMMAND_PATHS = {
    "submit": "prepkit.cli.start:submit",
    "run": "prepkit.cli.start:run",
    "status": "prepkit.cli.runs:status",
    "logs": "prepkit.cli.runs:logs",
    "retry": "prepkit.cli.start:retry",
    "cancel": "prepkit.cli.runs:cancel",
    "runs": "prepkit.cli.runs:runs",
    "preview": "prepkit.cli.outputs:preview",
    "inspect": "prepkit.cli.outputs:inspect",
    "dropped": "prepkit.cli.outputs:dropped",
    "report": "prepkit.cli.report:report",
    "check": "prepkit.cli.outputs:check",
    "export": "prepkit.cli.export:export",
    "list": "prepkit.cli.admin:list_",
    "fetch": "prepkit.cli.admin:fetch",
    "doctor": "prepkit.cli.admin:doctor",
    "clean": "prepkit.cli.admin:clean",
    "sbatch": "prepkit.cli.admin:sbatch",
    "plan": "prepkit.cli.admin:plan",
    "work": "prepkit.cli.admin:work",
    "completion": "prepkit.cli:completion",
}
for order, (name, path) in enumerate(_COMMAND_PATHS.items()):
    app.command(path, name=name, sort_key=order)


def commands() -> list[Callable[..., int | None]]:
    """Return the function of every command, in the order of the help."""
    return list(map(resolve_name, _COMMAND_PATHS.values()))


def __getattr__(name: str) -> object:
    if name == "_COMMANDS":
        return commands()
    raise AttributeError(name)


def _import_commands(tokens: list[str]) -> None:
    """Import the command that is named, or else all of them, as the help shows their summaries."""
    is_command = bool(tokens) and tokens[0] in _COMMAND_PATHS
    for name in tokens[:1] if is_command else _COMMAND_PATHS:
        app[name]


def _dashed(token: str) -> str:
    """--seq_len is --seq-len."""
    return re.sub(r"^--[a-z0-9_-]+", lambda flag: flag[0].replace("_", "-"), token)


def main(argv: list[str] | None = None, *, owns_process: bool = False) -> int:
    """Run a command, and return its exit status.

    With `owns_process`, nothing but prepkit has run in this process, so it is safe to fork.
    """
    tokens = [_dashed(token) for token in (sys.argv[1:] if argv is None else argv)]
    debug = "--debug" in tokens
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text, in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("prepkit")
    log.handlers, log.propagate = [Handler()], False
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        tokens = [token for token in tokens if token != "--debug"]
        _import_commands(tokens)
        if owns_process:
            gc.freeze()  # what the imports have made is never garbage
            gc.enable()
        if owns_process and tokens[:1] in (["run"], ["retry"]):
            from prepkit.launch.pool_process import fork_spare_pool

            fork_spare_pool()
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
        is_expected = isinstance(error, PrepkitError | OSError | MemoryError)
        warn(f"Error: {explain(error)}{'' if is_expected else ' (--debug shows the traceback)'}")
        return error.exit_status if isinstance(error, PrepkitError) else 1
