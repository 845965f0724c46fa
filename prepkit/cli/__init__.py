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

from prepkit.cli.terminal import INTERRUPTED, StderrHandler, warn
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
    "sbatch": "prepkit.cli.plain_sbatch:sbatch",
    "plan": "prepkit.cli.plain_sbatch:plan",
    "work": "prepkit.cli.plain_sbatch:work",
    "completion": "prepkit.cli:completion",
}
for order, (name, path) in enumerate(_COMMAND_PATHS.items()):
    app.command(path, name=name, sort_key=order)


def command_functions() -> list[Callable[..., int | None]]:
    """Return the function of every command, in the order of the help."""
    return list(map(resolve_name, _COMMAND_PATHS.values()))


def _import_commands(command: str | None) -> None:
    """Import the command that is named, or else all of them, as the help shows their summaries."""
    names = [command] if command in _COMMAND_PATHS else list(_COMMAND_PATHS)
    for name in names:
        app[name]  # cyclopts imports a command when it is looked up


def _dashed(token: str) -> str:
    """Spell a flag with dashes, so that --seq_len means --seq-len."""
    return re.sub(r"^--[a-z0-9_-]+", lambda flag: flag[0].replace("_", "-"), token)


def _log_to_stderr(*, debug: bool) -> None:
    log = logging.getLogger("prepkit")
    log.handlers = [StderrHandler()]
    log.propagate = False
    log.setLevel(logging.DEBUG if debug else logging.INFO)


def _after_imports(command: str | None) -> None:
    """In a process of prepkit's own, do what is best done between the imports and the work."""
    gc.freeze()  # what the imports have made is never garbage
    gc.enable()
    if command in ("run", "retry"):
        from prepkit.launch.pool_process import fork_spare_pool

        fork_spare_pool()


def main(argv: list[str] | None = None, *, owns_process: bool = False) -> int:
    """Run a command, and return its exit status.

    With `owns_process`, nothing but prepkit has run in this process, so it is safe to fork.
    """
    tokens = [_dashed(token) for token in (sys.argv[1:] if argv is None else argv)]
    debug = "--debug" in tokens
    tokens = [token for token in tokens if token != "--debug"]
    command = tokens[0] if tokens else None
    if isinstance(sys.stdout, io.TextIOWrapper):  # for users' text in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    _log_to_stderr(debug=debug)
    try:
        _import_commands(command)
        if owns_process:
            _after_imports(command)
        return app(tokens, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        warn(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        warn("Interrupted. Finished parts are kept, and the same command goes on from them.")
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if debug:
            raise
        is_expected = isinstance(error, PrepkitError | OSError | MemoryError)
        hint = "" if is_expected else " (--debug shows the traceback)"
        warn(f"Error: {explain(error)}{hint}")
        return error.exit_status if isinstance(error, PrepkitError) else 1
