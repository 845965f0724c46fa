"""Telling languages apart, and judging each by its own settings."""

import gzip
import json
import random

import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from support.corpora import drops, numbered
from support.crawls import WEB, train_fasttext

from prepkit.steps.quality_rules import bundled_settings

SENTENCES = {
    "en": "the keeper of the lighthouse went down to the harbour and waited with his dog for boats "
    "that have not come back since morning while rain fell over the old grey town",
    "de": "der Wärter des Leuchtturms ging mit dem Hund zum Hafen hinunter und wartete auf die "
    "Boote welche seit dem Morgen nicht zurückgekommen waren während es in der Stadt regnete",
    "ru": "смотритель маяка спустился в гавань и ждал с собакой лодки которые не вернулись на "
    "берег из моря пока над старым серым городом шёл дождь",
    "zh": "灯塔 的 看守人 带着 他的 狗 走到 港口 等待 那些 从 早上 就 没有 回来 的 渔船 而 雨水 "
    "落在 古老 灰色 城市 中",
    "ja": "灯台 の 管理人 は 犬 を 連れて 港 に 下りて 朝 から 戻って こない 船 が 帰る まで 古い "
    "町 で 待って いました",
    "th": "ผู้ดูแล ประภาคาร เดิน ลง ไป ที่ ท่าเรือ และ รอ เรือ ของ ชาวประมง ซึ่ง ยัง ไม่ ได้ กลับ มา ใน "
    "ตอนเช้า ขณะ ฝน ตก เหนือ เมือง เก่า",
}
UNSPACED = ("zh", "ja", "th")


def prose_in(code, seed=0, words=150):
    draw = random.Random(seed)
    joiner, end = ("", "。" if code != "th" else " ") if code in UNSPACED else (" ", ". ")
    pool = SENTENCES[code].split()
    return end.join(joiner.join(draw.sample(pool, 15)) for _ in range(words // 15)) + end.strip()


def test_languages_and_scores_are_py3langids(build):
    texts = [prose_in(code, words=words) for code in SENTENCES for words in (15, 90)]
    made = build("text", texts, None, language=",".join(SENTENCES))
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    languages, scores = zip(*map(identifier.classify, texts), strict=True)
    assert made.columns["language"] == list(languages)
    assert made.columns["language_score"] == pytest.approx(scores, abs=1e-3)


def test_markup_and_digits_are_no_language(build):
    tags = '<div class="the-main-content"><span title="and the rest of it"></span></div>' * 9
    texts = [prose_in("en"), "1907 12.5 " * 50, tags, "https://example.org/the/lamp", "... ---"]
    made = build("text", texts, None, language="en")
    assert [entry.because for entry in drops(made)] == ["it is in no language"] * 4


def test_each_language_is_judged_by_its_own_settings(build):
    good = [prose_in(code) for code in SENTENCES]
    bad = [prose_in(code, words=15) for code in SENTENCES]
    bad += [prose_in(code, 1, 30) * 9 for code in SENTENCES]
    made = build("text", [*good, *bad, "12 34 " * 99], None, quality="fineweb2")
    assert (made.columns["text"], made.columns["language"]) == (good, list(SENTENCES))
    found = drops(made)
    assert [entry.reason for entry in found[:6]] == ["fineweb2_min_words"] * 6
    assert all("gram" in entry.reason for entry in found[6:12])
    assert found[7].because.endswith("for deu_Latn")
    assert (found[-1].reason, found[-1].because) == ("fineweb2_no_settings", "it is in no language")
    lenient = build(
        "text",
        bad[:2],
        None,
        quality="fineweb2",
        thresholds={
            "min_words": 5,
            "max_top_2_gram": 1,
            "max_top_3_gram": 1,
            "max_top_4_gram": 1,
            "min_stop_words": 0,
        },
    )
    assert lenient.columns["text"] == bad[:2]


def test_english_rules_stop_at_other_text_and_name_the_flags_that_fit(build):
    texts = [prose_in("de", seed) for seed in range(4)]
    message = build.refusal("text", texts, None, quality="gopher,fineweb", clean="c4")
    assert "--quality fineweb2" in message and "--language en" in message


def test_a_fasttext_model_tells_more_languages_whose_settings_are_read(build, tmp_path):
    names = {"deu_Latn": "de", "qaa_Cyrl": "ru"}
    examples = {name: [prose_in(code, n, 30) for n in range(99)] for name, code in names.items()}
    options = {"language_model": train_fasttext(tmp_path, examples), "quality": "fineweb2"}
    texts = numbered([prose_in("de"), prose_in("ru")])
    (entry,) = drops(build("text", texts, None, **options))
    assert "no settings for qaa_Cyrl" in entry.because
    settings = vars_of(bundled_settings().settings["rus_Cyrl"])
    (tmp_path / "qaa_Cyrl.yml").write_text(
        "".join(f"{k}: {json.dumps(v)}\n" for k, v in settings.items())
    )
    made = build("text", texts, None, language_settings=tmp_path, **options)
    assert made.columns["language"] == list(names)
    assert "Did you mean 'deu_Latn'" in build.refusal(
        "text", texts, None, language="deu_latn", **options
    )


def vars_of(settings):
    return {name: getattr(settings, name) for name in settings.__struct_fields__}


@pytest.mark.data
def test_the_carried_settings_are_fineweb2s():
    lines = gzip.decompress((WEB / "fineweb2-settings.jsonl.gz").read_bytes()).splitlines()
    published = {entry.pop("language"): entry for entry in map(json.loads, lines)}
    carried = bundled_settings()
    assert len(carried.names) > 130
    for name, settings in carried.settings.items():
        assert json.loads(json.dumps(vars_of(settings))) == published[name]
