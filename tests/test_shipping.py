"""prepkit as users install it, away from the checkout."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import EVERYTHING, READY, ROOT, stored
from support.marks import slow


def call(*words, cwd):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result
    return result.stdout


def test_every_package_that_is_imported_is_asked_for():
    """Most would be there anyway, as the development environment has them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    declared = {
        canonicalize_name(Requirement(line).name)
        for line in chain(project["dependencies"], *extras)
    }
    nodes = chain(*(ast.walk(ast.parse(p.read_text())) for p in ROOT.glob("prepkit/**/*.py")))
    imported = {
        name.partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in [getattr(node, "module", None) or node.names[0].name]
    }
    come_with_others = {"accelerate", "markupsafe", "peft", "trl", "yaml"}
    packages = packages_distributions()
    for name in imported - sys.stdlib_module_names - come_with_others - {"prepkit"}:
        assert declared & set(map(canonicalize_name, packages.get(name, []))), name


@pytest.mark.slurm
@pytest.mark.parametrize("way", ["wheel", slow("git")])
def test_the_main_job_and_a_crawl_run_from_an_installed_copy(way, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "prepkit", source / "prepkit")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip = (sys.executable, "-m", "pip")
    if way == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for words in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
            call("git", *words, cwd=source)
        package = f"git+file://{source}"
    venv.create(home, symlinks=True)
    python, program = home / "bin/python", home / "bin/prepkit"
    call(*pip, "--python", python, "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(source)
    # It borrows the dependencies. `make demo` shows that the declared ones are enough.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    found = call(python, "-c", "import prepkit; print(prepkit.__file__)", cwd=tmp_path)
    assert found.strip() == str(packages / "prepkit/__init__.py")
    assert (packages / "prepkit/py.typed").exists()
    script = call(program, "sbatch", "--template", "train", cwd=tmp_path)
    assert script == (READY / "train.sbatch").read_text()
    what = ("--all", "--synthetic", *(() if EVERYTHING else ("--models", "gpt2", "--limit", 4)))
    where = ("--partition", "gpu", "--max-jobs", 1, "--cpus", 1, "--save-dir", tmp_path / "out")
    shown = call(program, "submit", *what, *where, "--wait", cwd=tmp_path)
    assert re.search(r"done, (17|68) of \1 outputs done", shown)
    call(program, "report", tmp_path / "out/gpt2/qa_mmlu", cwd=tmp_path)
    assert "<style>:root" in (tmp_path / "report.html").read_text()
    assert "The loader check passed" in shown

    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    if not EVERYTHING:  # an installed copy would compile every curation kernel again
        settings = (
            'name = "web"',
            'data = "sample/crawl.warc"',
            'recipe = "lm"',
            'models = "gpt2"',
        )
        (tmp_path / "jobs/crawl.toml").write_text("\n".join([*settings, 'keep_columns = "url"']))
    crawl = ("jobs/crawl.toml", "--save-dir", tmp_path / "crawled")
    assert "Ready: " in call(program, "run", *crawl, cwd=tmp_path)
    assert "https://" in stored(tmp_path / "crawled/gpt2/web")["url"][0]
