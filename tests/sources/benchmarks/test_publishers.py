"""The publishers' own downloads give the rows that the Hub has."""

import gzip
import json
import re

import pytest
from support import DATA, MIRROR, gpt2_documents, manifest, prose, stored
from support.building import examples_of
from support.mirrors import write_glue

import prepkit
from prepkit.job.choices import catalogue
from prepkit.job.options import Job
from prepkit.plan.inputs import PlanContext
from prepkit.plan.task_inputs import task_input


def planned(task, root, save_dir, **options):
    job = Job(data_root=str(root), save_dir=str(save_dir), **options)
    return task_input(catalogue()[task], job, PlanContext.of(job))


def read(made, cuts):
    """Each split's examples: all that a recipe's rows are made from."""

    return {split: examples_of(made, split, cuts) for split in made.splits}


@pytest.fixture
def examples(tmp_path):
    return lambda task, root, **options: read(planned(task, root, tmp_path, **options), tmp_path)


def unpack(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    return root


# The rows that the two samples share, at least, by split.
OVERLAP = {
    "sst2": {"train": 7000, "validation": 872, "test": 1821},
    "mrpc": {"train": 1500, "validation": 408, "test": 1500},
    "qnli": {"train": 240, "validation": 1500, "test": 1600},
    "mnli": {"train": 360, "validation_matched": 2, "validation_mismatched": 2}
    | {"test_matched": 1, "test_mismatched": 1},
    "cola": {"train": 7000, "validation": 1043, "test": 1063},
    "rte": {"train": 1100, "validation": 277, "test": 1700},
    "stsb": {"train": 2600, "validation": 1500, "test": 1379},
    "qqp": {"train": 2700, "validation": 9, "test": 9},
    "wnli": {"train": 500, "validation": 71, "test": 146},
    "imdb": {"train": 50, "test": 50},
    "wikitext2": {"validation": 60, "test": 60},
    "ptb": {"train": 3200, "validation": 3370, "test": 3761},
    "c4": {"train": 190},
    "squad_v2": {"train": 1100, "validation": 600},
    "gsm8k": {"train": 700, "test": 700},
    "mmlu": {"dev": 30, "validation": 126, "test": 1172},
}


@pytest.mark.data
@pytest.mark.parametrize("task", sorted(set(catalogue()) - {"wikitext103"}))
def test_an_original_agrees_with_the_hub(examples, task):
    def key(example, split):
        if task != "mrpc":
            return repr(example)
        # The Hub's text has spaces around punctuation, and GLUE's test.tsv has no labels.
        return re.sub(r"\s", "", repr(example[0] if split == "test" else example))

    original = examples(task, DATA / "original")
    hub = examples(task, MIRROR, c4_shards=4)
    assert set(original) == set(OVERLAP[task])
    for split, least in OVERLAP[task].items():
        known = {key(example, split) for example in hub[split]}
        shared = sum(key(example, split) in known for example in original[split])
        assert shared >= least
        # In one row of the QNLI samples, the Hub's copy has a quote that the other lacks.
        assert len(original[split]) - shared == ((task, split) == ("qnli", "validation"))


@pytest.mark.data
@pytest.mark.parametrize("task", ["stsb", "imdb", "wikitext2", "squad_v2", "mmlu"])
def test_slices_and_limits_do_not_change_an_original(examples, tmp_path, task):
    whole = examples(task, DATA / "original")
    sliced = planned(task, DATA / "original", tmp_path, slice_mb=0.02)
    assert max(map(len, sliced.splits.values())) > 2
    assert read(sliced, tmp_path) == whole
    assert examples(task, DATA / "original", limit=27) == {s: whole[s][:27] for s in whole}


@pytest.mark.data
def test_the_ids_are_those_from_the_hub(new_save_dir):
    options = {"tasks": "stsb,mmlu", "subjects": "anatomy", "models": "t5", "limit": 200}
    original, hub = (
        prepkit.prepare(
            data_root=root, save_dir=new_save_dir(), format="arrow", workers=1, **options
        )
        for root in (DATA / "original", MIRROR)
    )
    for name in hub:
        assert stored(original[name], "validation") == stored(hub[name], "validation")
        assert manifest(original[name])["source"]["revision"] == "original"
        assert manifest(hub[name])["source"]["revision"] is None


def test_wikitext_103_in_slices(save_dir, tmp_path):
    articles = [
        f" = Title {n} = \n {text}\n = x = \n y\n = = Part = = \n"
        for n, text in enumerate(prose(20))
    ]
    raw = "".join(" \n" + article.replace("\n", "\n \n", 1) for article in articles)
    root = unpack(tmp_path, {"wikitext-103-raw/wiki.train.raw": raw + " \n"})
    options = {"models": "gpt2", "format": "arrow", "slice_mb": 0.0005, "workers": 1}
    (output,) = prepkit.prepare(
        tasks="wikitext103", data_root=root, save_dir=save_dir, **options
    ).values()
    assert len(manifest(output)["splits"]["train"]["parts"]) > 3
    assert stored(output)["input_ids"] == gpt2_documents(articles)


@pytest.mark.parametrize("folder", ["wikitext-103", "wikitext-103-raw"])
def test_tokens_files_are_never_taken_for_raw_wikitext(examples, tmp_path, folder):
    unpack(tmp_path, {f"{folder}/wiki.train.tokens": " \n = <unk> = \n \n"})
    with pytest.raises(prepkit.InputError, match=r"wiki\.train\.tokens .* another dataset"):
        examples("wikitext103", tmp_path)


MRPC = '\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"a\tb"\n'
SQUAD = {"context": "a b", "qas": [{"id": "1", "question": "q", "answers": []}]}
DOWNLOADS = {
    "mrpc": (
        {
            "glue_data/MRPC/test.tsv": "index" + MRPC,
            "glue_data/MRPC/msr_paraphrase_test.txt": "\ufeffQuality" + MRPC,
        },
        {"test": [(['"a', 'b"'], 1)]},
    ),
    "cola": (
        {"CoLA/dev.tsv": "gj04\t0\t*\ta\n", "CoLA/test.tsv": "index\tsentence\n0\tb\n"},
        {"validation": [(["a"], 0)], "test": [(["b"], None)]},
    ),
    "imdb": (
        {
            f"aclImdb/train/{name}.txt": name
            for name in ("pos/0_9", "neg/10_1", "neg/2_1", "neg/._2_1", "unsup/0_0", "urls_neg")
        },
        {
            "train": [(["neg/2_1"], 0), (["neg/10_1"], 0), (["pos/0_9"], 1)],
            "unsupervised": [(["unsup/0_0"], None)],
        },
    ),
    "ptb": (
        {f"simple-examples/data/ptb{kind}.valid.txt": f" a{kind} \n" for kind in ("", ".char")},
        {"validation": ["a"]},
    ),
    "c4": (
        {f"c4/en/c4-train.0000{n}-of-01024.json.gz": f'{{"text": "{n}"}}\n' for n in range(2)},
        {"train": ["0"]},
    ),
    "squad_v2": (
        {"dev-v2.0.json": json.dumps({"data": [{"paragraphs": [SQUAD]}]})},
        {"validation": [("1", "q", "a b", None, False, [])]},
    ),
    "gsm8k": (
        {"grade-school-math/grade_school_math/data/test.jsonl": '{"question": "q", "answer": "a"}'},
        {"test": [("q", "a")]},
    ),
    "mmlu": (
        {
            "data/val/world_religions_val.csv": '"a;\nb",1,None,3,4,C\n',
            "data/auxiliary_train/arc_easy.csv": "q,1,2,3,4,A\n",
        },
        {
            "validation": [("a;\nb", ["1", "None", "3", "4"], 2, "world_religions")],
            "auxiliary_train": [("q", ["1", "2", "3", "4"], 0, "")],
        },
    ),
}


@pytest.mark.parametrize("task", DOWNLOADS)
def test_a_download_as_it_unpacks(examples, tmp_path, task):
    files, expected = DOWNLOADS[task]
    root = unpack(tmp_path / "root", files)
    assert examples(task, root) == expected
    top = root / next(iter(files)).split("/")[0]
    assert examples(task, top if top.is_dir() else root) == expected


def test_mrpc_says_when_its_test_labels_are_missing(examples, tmp_path, caplog):
    unpack(tmp_path, {"MRPC/test.tsv": "index" + MRPC})
    assert examples("mrpc", tmp_path)["test"][0][1] is None
    assert "no labels without msr_paraphrase_test.txt" in caplog.text


def test_the_hub_layout_wins(examples, tmp_path):
    unpack(tmp_path, {"glue/SST-2/train.tsv": "sentence\tlabel\nfrom the publisher\t1\n"})
    assert examples("sst2", tmp_path) == {"train": [(["from the publisher"], 1)]}
    assert examples("sst2", write_glue(tmp_path, count=1))["train"] == [(prose(1), 0)]


def test_a_review_added_after_planning_is_noticed(tmp_path):
    made = planned("imdb", unpack(tmp_path, {"aclImdb/test/neg/0_1.txt": "a"}), tmp_path)
    unpack(tmp_path, {"aclImdb/test/neg/1_1.txt": ""})
    with pytest.raises(prepkit.InputError, match="changed after the run was planned"):
        read(made, tmp_path)


@pytest.mark.parametrize("text", ['{"data": [{"paragraphs": [', '{"data": [1]}', ""])
def test_a_damaged_squad_file_is_named(examples, tmp_path, text):
    with pytest.raises(prepkit.InputError, match=r"dev-v2\.0\.json is damaged"):
        examples("squad_v2", unpack(tmp_path, {"dev-v2.0.json": text}))
