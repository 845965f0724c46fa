"""The docs' Python runs, their profile parses and their links lead somewhere."""

import re
import shutil

import pytest
from support import ROOT

import prepkit
from prepkit.plan.job import Job, Slurm
from prepkit.plan.profile import with_profile

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, *pages):
    return [
        code
        for page in pages
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


def test_the_python_examples_run_on_the_demo(new_save_dir, monkeypatch):
    demo = new_save_dir("demo_output")
    shutil.copytree(ROOT / "jobs", demo.parent / "jobs")
    shutil.copytree(demo / ".prepkit", demo / "python/.prepkit", symlinks=True)
    monkeypatch.chdir(demo.parent)
    prepkit.prepare("jobs/demo.toml")
    examples = blocks("python", *PAGES)
    assert len(examples) >= 4
    for code in examples:
        exec(code, {})


def test_the_example_profile(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(*blocks("toml", ROOT / "docs/admins.md"))
    monkeypatch.setenv("PREPKIT_PROFILE", str(tmp_path / "site.toml"))
    assert with_profile(Job(), Slurm())[1].throttle == 16


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor.replace("-", " ") in re.findall(
                r"^#+ (.*)", path.read_text().lower(), re.MULTILINE
            )
