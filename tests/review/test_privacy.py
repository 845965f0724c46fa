"""What is shown of a record: only the fields that are used, as --map left them."""

import pytest
from support.chats import assistant, user
from support.corpora import document

ADDRESS = "keeper@example.org"
SCRUB = f"""
def scrub(record):
    return {{"text": record["text"].replace("{ADDRESS}", "[address]")}}
"""


def everything_shown(cli, output, tmp_path):
    page = tmp_path / "report.html"
    results = [cli("dropped", output), cli("inspect", output), cli("report", output, "--to", page)]
    assert [result.returncode for result in results] == [0, 0, 0]
    return "".join(result.stdout + result.stderr for result in results) + page.read_text()


def test_what_a_map_function_scrubs_is_never_quoted(build, cli, tmp_path):
    (tmp_path / "scrub.py").write_text(SCRUB)
    texts = [f"Write to {ADDRESS}: {document(0, 30)}"] * 2 + [f"Only {ADDRESS}"]
    made = build("lm", texts, "gpt2", map=f"{tmp_path}/scrub.py:scrub", dedup="exact", min_tokens=9)
    assert ADDRESS not in everything_shown(cli, made.path, tmp_path)
    listed = cli("dropped", made.path).stdout
    assert "Write to [address]" in listed and "Only [address]" in listed


@pytest.mark.parametrize(
    ("recipe", "record"),
    [
        ("lm", {"text": "Fog again", "notes": f"Ask {ADDRESS} about all of this"}),
        ("sft", {"messages": [user("Fog again", sender=ADDRESS), assistant("No")]}),
    ],
)
def test_an_unused_field_is_never_quoted(build, cli, tmp_path, recipe, record):
    made = build(recipe, [record, record], dedup="exact")
    assert ADDRESS not in everything_shown(cli, made.path, tmp_path)
    assert cli("dropped", made.path).stdout.count("Fog again") == 2


def test_a_report_replaces_only_a_report(build, cli, tmp_path):
    output, page = build("lm", ["Fog"], "gpt2").path, tmp_path / "index.html"
    page.write_text("<h1>My page</h1>")
    assert "not a prepkit report" in cli("report", output, "--to", page).stderr
    assert page.read_text() == "<h1>My page</h1>"
    page.unlink()
    assert [cli("report", output, "--to", page).returncode for _ in range(2)] == [0, 0]
