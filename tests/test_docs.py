"""The docs' commands run and print what the docs show, and their links and messages exist."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from support import MIRROR, ROOT, servers
from support.tiny import saved_model
from tools import options_page

import prepkit
from prepkit.cli import app, command_functions
from prepkit.job.job_file import with_profile
from prepkit.job.options import Job, Slurm
from prepkit.recipes import OFFERED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONG_PAGES = ("admins", "data", "fine-tuning", "recipes", "tasks", "training")
SHELL = """
set -e
make() { grep -q "make $1\\b" "$CI_SCRIPT"; }  # CI itself runs these, this test among them
prepkit() {
    if [[ " $* " == *" --all "* ]]; then set -- "$@" --models bert --limit 4; fi
    if [[ $1 == fetch ]]; then local -x HF_ENDPOINT=$HUB_STAND_IN; fi
    command prepkit "$@"
}
"""


def blocks(page, *languages):
    fenced = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    return [(language, code) for language, code in fenced if language in languages]


def commands(code):
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]


def marked(page):
    needs = []
    if blocks(page, "shell"):
        needs += ["slurm", "data"]
    if page.stem in LONG_PAGES:
        needs.append("slow")
    return pytest.param(page, id=page.name, marks=[getattr(pytest.mark, need) for need in needs])


@pytest.fixture(scope="module")
def demo(new_save_dir):
    save_dir = new_save_dir("demo_output")
    prepkit.prepare(ROOT / "jobs/demo.toml", save_dir=save_dir)
    return save_dir


@pytest.fixture
def clone(demo, tmp_path, monkeypatch):
    """What a clone holds after `make demo`."""
    for folder in ("jobs", "examples", "slurm_templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copytree(demo, tmp_path / demo.name, symlinks=True)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def bash(clone):
    def call(code):
        model = saved_model(clone / "model", "gpt2") if "$MODEL" in code else ""
        if "prepkit fetch" in code:  # the stand-in serves datasets alone
            saved_model(clone / "scratch/mirror/models/openai-community/gpt2", "gpt2")
        with servers.serve(servers.Hub, root=MIRROR) as hub:
            site = {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "SCRATCH": str(clone / "scratch"),
                "MODEL": str(model),
                "PREPKIT_DATA_ROOT": str(MIRROR),
                "HUB_STAND_IN": hub.url,
                "CI_SCRIPT": str(ROOT / ".ci/run"),
                "GLOO_SOCKET_IFNAME": "lo",
                **dict.fromkeys(("MASTER_ADDR", "PET_LOCAL_ADDR"), "127.0.0.1"),
            }
            words = ["bash", "-c", SHELL + code]
            result = subprocess.run(words, env=os.environ | site, capture_output=True, text=True)
        assert result.returncode == 0, (code, result.stdout, result.stderr)
        return result.stdout

    return call


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::trl", "ignore:::torch")
@pytest.mark.parametrize("page", [marked(p) for p in PAGES if blocks(p, "sh", "shell", "python")])
def test_the_examples_run(page, bash, cli):
    names = {}
    printed = None
    for language, code in blocks(page, "sh", "shell", "python", "text"):
        if language == "python":
            exec(code, names)
        elif language == "shell":
            printed = bash(code)
        elif language == "sh":
            printed = ""
            for program, *arguments in commands(code):
                result = cli(*arguments)
                assert (program, result.returncode) == ("prepkit", 0), (arguments, result)
                printed += result.stdout
        elif printed is not None:
            for shown in re.split("[…\n]", code):
                assert shown.strip() in printed
        if language not in ("sh", "shell"):
            printed = None


@pytest.mark.slow
@pytest.mark.data
def test_three_real_sources_go_to_lora_steps_and_a_score(bash, clone):
    (clone / "jobs/data").mkdir()
    for name in ("alpaca/alpaca_en_demo.json", "sharegpt/dummy_conversation.json"):
        shutil.copy(MIRROR.parent / "original" / name, clone / "jobs/data")
    ((_, code),) = blocks(ROOT / "docs/fine-tuning.md", "bash")
    printed = bash(code)
    assert "eval_gsm8k_loss" in printed and "test accuracy: " in printed
    sources = json.loads((clone / "tuned/prepkit.json").read_bytes())["train"]["sources"]
    rows = {name: source["rows"] for name, source in sources.items()}
    assert rows == {"alpaca": 100, "identity": 20, "gsm8k": 200}


def test_the_examples_in_the_help_parse():
    for command in command_functions():
        example = re.search(r"Example: (?:\w+=\$\()?prepkit ([^>)\n]*)", command.__doc__)
        assert app.parse_args(shlex.split(example[1]), exit_on_error=False)[0] is command


def test_the_help_opens_with_a_dozen_flags(cli):
    shown = cli("run", "--help").stdout
    first = re.search(r"What most runs need(.*?)╰", shown, re.DOTALL)
    assert len(re.findall(r"(?m)^│ --", first[1])) == 12
    assert not re.search(r"(?m)^│ --", shown[: first.start()])


def test_every_recipe_has_an_example():
    text = "".join(code for _, code in blocks(ROOT / "docs/recipes.md", "sh"))
    assert set(re.findall(r"--recipe (\w+)", text)) == set(OFFERED)
    assert f"[{len(OFFERED)} recipes]" in PAGES[0].read_text()


def test_the_example_profile_and_job_file(tmp_path, monkeypatch):
    ((_, job),) = blocks(ROOT / "docs/pretraining.md", "toml")
    assert (ROOT / "jobs/crawl.toml").read_text().endswith(job)
    ((_, profile),) = blocks(ROOT / "docs/admins.md", "toml")
    (tmp_path / "site.toml").write_text(profile)
    monkeypatch.setenv("PREPKIT_PROFILE", str(tmp_path / "site.toml"))
    assert with_profile(Job(), Slurm())[1].throttle == 16


def test_troubleshooting_quotes_real_messages():
    nodes = (n for p in ROOT.glob("prepkit/**/*.py") for n in ast.walk(ast.parse(p.read_bytes())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"(?m)^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = [message for cell in cells for message in cell.split("`, `")]
    assert quoted
    assert [message for message in quoted if message not in strings] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_architecture_names_real_files():
    paths = re.findall(r"`([\w/]+\.(?:py|toml))`", (ROOT / "docs/development.md").read_text())
    folders = (ROOT / "prepkit", ROOT / "tests")
    files = [*ROOT.iterdir(), *(file for folder in folders for file in folder.rglob("*.*"))]
    assert paths
    assert [path for path in paths if not any(file.match(path) for file in files)] == []


def test_the_reference_has_not_drifted():
    assert (ROOT / "docs/options.md").read_text() == options_page.page(), "make docs"
    options = options_page.page().partition("## Quality thresholds")[0]
    assert options.count("\n| `--") == len(fields(Job)) - 1 + len(fields(Slurm))
