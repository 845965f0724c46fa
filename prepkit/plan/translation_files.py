"""A user's translations: which text files are pairs, and which languages are to be read."""

import logging
import re
from collections import defaultdict
from dataclasses import replace as replace_options
from typing import Any

from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.job.options import DatasetOptions, given_options, has_map_function
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.formats.languages import TRANSLATION, codes_for, language_of
from prepkit.sources.formats.paired_text import PAIRED_TEXT, SIDES
from prepkit.sources.formats.translation_xml import XML_FORMATS, languages_in
from prepkit.sources.records import File, Files, Format

log = logging.getLogger("prepkit")

_SIDE_OF_WORD = {
    **dict.fromkeys(("source", "src"), "source"),
    **dict.fromkeys(("target", "tgt", "trg"), "target"),
}
_LONG_CODE = r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}[-_](?:[A-Z]{2}|[A-Z][a-z]{3})"  # eng_Latn, pt-BR
_SHORT_CODE = r"[a-z]{2}|[A-Z]{2}"
_OTHER_EXTENSIONS = {"md", "py", "sh", "js", "db", "gz", "xz", "pq"}


def takes_translations(data: DatasetOptions) -> bool:
    return data.recipe == "seq2seq"


def _given_languages(data: DatasetOptions) -> list[str | None]:
    """Return the source's and the target's language, where a column's name or a flag gives it."""
    options = given_options(data)
    columns = [*split_commas([options.get("text_column", "")]), "", ""][:2]
    columns[1] = options.get("target_column", columns[1])
    languages = []
    for column, flag in zip(columns, ("source_lang", "target_lang"), strict=True):
        languages.append(column.removeprefix(f"{TRANSLATION}.") if column else options.get(flag))
    return languages


def _tag_pattern(data: DatasetOptions) -> re.Pattern[str]:
    """Return what finds a language or a side in a file's name, such as `en` or `src`."""
    named = sorted(filter(None, _given_languages(data)), key=len, reverse=True)
    tags = "|".join([_LONG_CODE, *map(re.escape, named), *_SIDE_OF_WORD, _SHORT_CODE])
    return re.compile(rf"(?<![^._-])(?:{tags})(?![^._-])")


def format_of_language_suffix(data: DatasetOptions, suffix: str) -> Format | None:
    """Return `text` for an extension such as `.en` or `.src`."""
    tag = suffix.removeprefix(".")
    is_tag = _tag_pattern(data).fullmatch(tag) and tag.lower() not in _OTHER_EXTENSIONS
    return "text" if is_tag else None


def _ways_to_pair(file: File, pattern: re.Pattern[str]) -> list[tuple[str, str]]:
    """Return each tag in a file's name, last first, with the path that its partner would share."""
    folder, _, name = file.path.rpartition("/")
    name = name.rpartition(".")[0] if file.compression else name
    ways = []
    for match in pattern.finditer(name):
        if match[0].lower() not in _OTHER_EXTENSIONS:
            shared_path = f"{folder}/{name[: match.start()]}*{name[match.end() :]}"
            ways.append((shared_path, _SIDE_OF_WORD.get(match[0], match[0])))
    return ways[::-1]


def _paired(files: list[File], data: DatasetOptions) -> list[File]:
    """Return a split's files, with each pair of text files as one."""
    pattern = _tag_pattern(data)
    ways = {file: _ways_to_pair(file, pattern) for file in files if file.format == "text"}
    tags_of_path = defaultdict[str, set[str]](set)
    for file_ways in ways.values():
        for shared_path, tag in file_ways:
            tags_of_path[shared_path].add(tag)
    groups = defaultdict[str, list[File]](list)
    for file, file_ways in ways.items():
        shared = [(path, tag) for path, tag in file_ways if len(tags_of_path[path]) > 1]
        shared_path, tag = shared[0] if shared else (file.path, "")
        groups[shared_path].append(replace(file, tag=tag))
    if all(len(group) == 1 for group in groups.values()):
        return files
    pairs = []
    for first, *others in groups.values():
        if not others:
            raise InputError(
                f"{first.path} has no partner, though the other text files are pairs. Add the "
                "file that has its other side, or leave it out."
            )
        if len({file.tag for file in (first, *others)}) <= len(others):
            raise InputError(f"{first.path} has two partners for one side. Leave one out.")
        pairs.append(replace(first, form=PAIRED_TEXT).joined_by(others))
    return pairs + [file for file in files if file not in ways]


def pair_text_files(splits: Files, data: DatasetOptions) -> Files:
    """Join the text files whose names differ only in a language, as train.en and train.de do."""
    has_languages = any(_given_languages(data))
    are_txt = all(".txt" in file.path for files in splits.values() for file in files)
    if has_map_function(data) and are_txt and not has_languages:
        return splits  # the function makes a pair of each line, and part_aa.txt has no language
    paired = {split: _paired(files, data) for split, files in splits.items()}
    if data.document not in (None, "line") and paired != splits:
        raise InputError("Paired files are read a line at a time, so they take no --document.")
    return paired


def _has_languages(file: File) -> bool:
    return file.format in XML_FORMATS or (file.form == PAIRED_TEXT and file.tag not in SIDES)


def _languages_of(file: File, encoding: str | None) -> tuple[str | None, list[str]]:
    """Return the source language that a file declares, if any, and all of its language codes."""
    if file.form == PAIRED_TEXT:
        return None, [member.tag for member in file.with_companions()]
    return languages_in(replace(file, encoding=encoding))


def _short_codes(codes: list[str]) -> list[str]:
    """Return codes without their regions, unless those tell two apart, as in zh-CN and zh-TW."""
    distinct = list(dict.fromkeys(code.casefold() for code in codes))
    languages = list(map(language_of, distinct))
    return [
        language if languages.count(language) == 1 else code
        for code, language in zip(distinct, languages, strict=True)
    ]


def _direction(file: File, data: DatasetOptions, encoding: str | None) -> tuple[str, str]:
    """Return the source's and the target's language: as given, or else as the file shows."""
    source, target = _given_languages(data)
    if source and target:
        return source, target
    declared, codes = _languages_of(file, encoding)
    choices = _short_codes(codes)
    known = source or target or declared or ""
    matches = codes_for(known, choices, (known,))
    others = [choice for choice in choices if choice not in matches]
    if not codes:
        raise InputError(f"{file.path} holds no translations.")
    if len(matches) != 1 or len(others) != 1:
        raise InputError(
            f"{file.path} has texts in {', '.join(codes)}. Say which to translate from and to, as "
            f"in --source-lang {choices[0]} --target-lang {choices[-1]}"
        )
    return (others[0], target) if target else (source or matches[0], others[0])


def _require_languages(file: File, languages: tuple[str, str], encoding: str | None) -> None:
    _, codes = _languages_of(file, encoding)
    for language in languages:
        if codes and not codes_for(language, codes, languages):
            raise InputError(
                f"{file.path} has no text in {language!r}, but in {', '.join(codes)}. Choose two "
                f"of those with --source-lang and --target-lang. If the tokenizer has other codes "
                f"for them, add --text-column {TRANSLATION}.A,{TRANSLATION}.B."
            )


def choose_languages(
    splits: Files, data: DatasetOptions, encoding: str | None
) -> tuple[Files, DatasetOptions]:
    """Tell each file of translations which languages to read, and the recipe which columns."""
    translated = [[file for file in files if _has_languages(file)] for files in splits.values()]
    translated = [files for files in translated if files]
    if not translated or (has_map_function(data) and not all(_given_languages(data))):
        return splits, data
    languages = _direction(translated[0][0], data, encoding)
    for first, *others in translated:
        # The names of a pair give its languages, where XML would have to be read for them.
        for file in [first, *(file for file in others if file.form == PAIRED_TEXT)]:
            _require_languages(file, languages, encoding)
    if not all(_given_languages(data)):
        log.info("%s is read as translations from %s to %s.", translated[0][0].path, *languages)
    columns: dict[str, Any] = {}
    given_source, given_target = _given_languages(data)
    if not given_source:
        columns["text_column"] = f"{TRANSLATION}.{languages[0]}"
    if not given_target:
        columns["target_column"] = f"{TRANSLATION}.{languages[1]}"
    splits = {
        split: [replace(f, languages=languages) if _has_languages(f) else f for f in files]
        for split, files in splits.items()
    }
    return splits, replace_options(data, **columns)
