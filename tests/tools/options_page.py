"""Prints docs/options.md from the declarations. `make docs` writes it, and a test compares it."""

import inspect
import re
from dataclasses import fields

import prepkit
from prepkit.cli import _COMMANDS, app
from prepkit.job.job_file import MixTable
from prepkit.job.options import GROUPS, Data, Job, Slurm, flag
from prepkit.steps.quality_rules import ENGLISH_RULES

HEAD = """# Reference

This page lists every flag, job-file key and public Python name. `make docs` writes it.

An option is at once a flag, a key of a job file, and an argument of `prepkit.prepare` and
`prepkit.submit`. `--seq-len 512` is `seq_len = 512` in a file, and `seq_len=512` in Python. The
column *Key* says where the key goes in a job file. `dataset` is in a `[[datasets]]` table, or at
the top for all of them. `top` is only at the top, and `slurm` is in the `[slurm]` table.
"""


def _table(title, header, rows, intro=""):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    return "\n".join([title, "", *[intro, ""] * bool(intro), *lines, ""])


def _arguments(command):
    found = app[command].assemble_argument_collection(parse_docstring=True)
    return [argument for argument in found if argument.show]


def _cells(argument):
    choices = "\\|".join(argument.get_choices() or ())
    name, meaning = f"{argument.name} {choices}".strip(), " ".join(argument.parameter.help.split())
    return f"`{name}`", re.sub(r"(<\w+>(?:/<\w+>|\.<\w+>)?)", r"`\1`", meaning)


def _options():
    kinds = {"top": Job, "dataset": Data, "slurm": Slurm}
    places = {flag(f.name): place for place, kind in kinds.items() for f in fields(kind)}
    arguments = [argument for argument in _arguments("submit") if argument.name in places]
    for group in GROUPS:
        rows = [(*_cells(a), places[a.name]) for a in arguments if group in a.parameter.group]
        yield _table(f"## {group.name}", ("Flag", "Meaning", "Key"), rows)


def _commands():
    for command in _COMMANDS:
        name, own = command.__name__.rstrip("_"), inspect.signature(command).parameters
        rows = [_cells(a) for a in _arguments(name) if a.field_info.name in own and not a.keys]
        also = {"what": "the options above", "slurm": "Slurm's options"}
        takes = " and ".join(text for key, text in also.items() if key in own)
        intro = command.__doc__.splitlines()[0] + f" It takes {takes}." * bool(takes)
        title = f"### prepkit {name}"
        yield (
            _table(title, ("Argument", "Meaning"), rows, intro) if rows else f"{title}\n\n{intro}\n"
        )


def _signature(name):
    own = inspect.signature(getattr(prepkit, name))
    plain = [parameter.replace(annotation=parameter.empty) for parameter in own.parameters.values()]
    return f"{name}{own.replace(parameters=plain, return_annotation=own.empty)}"


def _python():
    for name in sorted(
        prepkit.__all__, key=lambda name: "compat" in getattr(prepkit, name).__module__
    ):
        own = getattr(prepkit, name)
        is_error = isinstance(own, type) and issubclass(own, Exception)
        yield f"`{name if is_error else _signature(name)}`", own.__doc__.splitlines()[0]


def _mix_keys():
    told = dict(re.findall(r"(?m)^ +(\w+): (.*)", prepkit.load.__doc__ + prepkit.mix.__doc__))
    return [(f"`{name}`", told[name]) for name in MixTable.__struct_fields__]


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
