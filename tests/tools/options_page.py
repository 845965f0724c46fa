"""Prints docs/options.md from the declarations. `make docs` writes it, and a test compares it."""

import inspect
import re
from dataclasses import fields

import prepkit
from prepkit.cli import app, command_functions
from prepkit.job.job_file import MixTable
from prepkit.job.options import GROUPS, DatasetOptions, Job, Slurm, flag
from prepkit.steps.quality_rules import ENGLISH_RULES

HEAD = """# Reference

This page lists every flag, job-file key and public Python name. `make docs` generates it.

Each option is a flag, a key in a job file, and an argument of `prepkit.prepare` and
`prepkit.submit`. `--seq-len 512` is `seq_len = 512` in a file, and `seq_len=512` in Python.

The column *Key* says where the key goes in a job file. `dataset` means in a `[[datasets]]` table,
or at the top to apply to every dataset. `top` means only at the top, and `slurm` means in the
`[slurm]` table.
"""


def _table(title, header, rows, intro=""):
    lines = [title, ""]
    if intro:
        lines += [intro, ""]
    for cells in (header, ["---"] * len(header), *rows):
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _arguments(command):
    arguments = app[command].assemble_argument_collection(parse_docstring=True)
    return [argument for argument in arguments if argument.show]


def _cells(argument):
    choices = "\\|".join(argument.get_choices() or ())
    name = f"{argument.name} {choices}".strip()
    meaning = " ".join(argument.parameter.help.split())
    # Markdown would take a bare <model> for an HTML tag.
    return f"`{name}`", re.sub(r"(<\w+>(?:/<\w+>|\.<\w+>)?)", r"`\1`", meaning)


def _options():
    tables = {"top": Job, "dataset": DatasetOptions, "slurm": Slurm}
    table_of = {flag(f.name): table for table, options in tables.items() for f in fields(options)}
    arguments = [argument for argument in _arguments("submit") if argument.name in table_of]
    for group in GROUPS:
        rows = [(*_cells(a), table_of[a.name]) for a in arguments if group in a.parameter.group]
        yield _table(f"## {group.name}", ("Flag", "Meaning", "Key"), rows)


def _commands():
    shared_options = {"what": "the options above", "slurm": "Slurm's options"}
    for command in command_functions():
        name = command.__name__.rstrip("_")
        parameters = inspect.signature(command).parameters
        rows = [
            _cells(argument)
            for argument in _arguments(name)
            if argument.field_info.name in parameters and not argument.keys
        ]
        intro = command.__doc__.splitlines()[0]
        also_takes = [text for key, text in shared_options.items() if key in parameters]
        if also_takes:
            intro += f" It takes {' and '.join(also_takes)}."
        title = f"### prepkit {name}"
        if rows:
            yield _table(title, ("Argument", "Meaning"), rows, intro)
        else:
            yield f"{title}\n\n{intro}\n"


def _signature(name):
    """Return a public function's signature, without its type annotations."""
    signature = inspect.signature(getattr(prepkit, name))
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def _python():
    def is_compat(name):
        return "compat" in getattr(prepkit, name).__module__

    for name in sorted(prepkit.__all__, key=is_compat):
        value = getattr(prepkit, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        yield f"`{name if is_error else _signature(name)}`", value.__doc__.splitlines()[0]


def _mix_keys():
    docstrings = prepkit.load.__doc__ + prepkit.mix.__doc__
    # An argument's description continues on the lines that are indented further than its name.
    meanings = {
        name: " ".join(meaning.split())
        for _, name, meaning in re.findall(r"(?m)^( +)(\w+): (.*(?:\n\1 +.*)*)", docstrings)
    }
    return [(f"`{name}`", meanings[name]) for name in MixTable.__struct_fields__]


def page():
    rules = [(f"`{r.name}`", r.family, f"{r.limit:,g} {r.measures}") for r in ENGLISH_RULES]
    return "\n".join(
        [
            HEAD,
            *_options(),
            _table("## Quality thresholds", ("Name", "Rules", "Limit"), rules),
            _table("## The mix table", ("Key", "Meaning"), _mix_keys()),
            "## Commands\n",
            *_commands(),
            _table("## Python", ("Name in `prepkit`", "Meaning"), list(_python())),
        ]
    )


if __name__ == "__main__":
    print(page(), end="")
