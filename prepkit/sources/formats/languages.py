"""Matching the language codes that a user gives with those that translation files have."""

import re

from prepkit.sources.records import Fields

TRANSLATION = "translation"  # the column, which has a text for each language, as on the Hub
UNDECLARED = "und"  # the code of a target whose file does not give its language


def _subtags(code: str) -> list[str]:
    return re.split("[-_]", code.casefold())


def language_of(code: str) -> str:
    """Return a code without its region or script: `en` for `EN-us`."""
    return _subtags(code)[0]


def _is_variety(code: str, requested: str) -> bool:
    """Return whether two codes are of one language, with no other region or script named."""
    language, *details = _subtags(code)
    requested_language, *requested_details = _subtags(requested)
    # NLLB writes `eng_Latn` for `en`. mBART writes `en_XX` for English of any region.
    is_nllb_code = len(requested_language) == 3 and bool(requested_details)
    if language != requested_language:
        return is_nllb_code and language == TWO_LETTER_CODES.get(requested_language)
    if not details or not requested_details or requested_details == ["xx"]:
        return True
    return set(requested_details) <= set(details)


# NLLB's three-letter codes, with the two letters that files usually use. The first two
# of the three will not do: est is Estonian, and es is Spanish.
_CODE_PAIRS = """
    afr:af amh:am arb:ar ara:ar bel:be ben:bn bul:bg cat:ca ces:cs cym:cy dan:da deu:de ell:el
    eng:en est:et eus:eu fin:fi fra:fr gle:ga glg:gl guj:gu hau:ha heb:he hin:hi hrv:hr hun:hu
    hye:hy ind:id isl:is ita:it jpn:ja kan:kn kat:ka kaz:kk khm:km kor:ko lit:lt lvs:lv mal:ml
    mar:mr mkd:mk mlt:mt mya:my nld:nl nob:nb npi:ne pes:fa pol:pl por:pt ron:ro rus:ru sin:si
    slk:sk slv:sl som:so spa:es srp:sr swe:sv swh:sw tam:ta tel:te tgl:tl tha:th tur:tr ukr:uk
    urd:ur vie:vi xho:xh yor:yo zho:zh zsm:ms zul:zu
"""
TWO_LETTER_CODES = dict(pair.split(":") for pair in _CODE_PAIRS.split())


def codes_for(requested: str, codes: list[str], all_requested: tuple[str, ...]) -> list[str]:
    """Return those of a file's codes that a requested language may mean."""
    if exact := [code for code in codes if _subtags(code) == _subtags(requested)]:
        return exact
    taken = [_subtags(other) for other in all_requested]  # as in a translation from pt to pt-BR
    free = [code for code in codes if _subtags(code) not in taken]
    if varieties := [code for code in free if _is_variety(code, requested)]:
        return varieties
    others = [other for other in all_requested if other != requested]
    declared = [code for code in codes if code != UNDECLARED]
    has_the_others = all(any(_is_variety(code, other) for code in declared) for other in others)
    return [UNDECLARED] if UNDECLARED in codes and has_the_others else []


def translation_fields(texts: dict[str, str | None], requested: tuple[str, ...]) -> Fields | str:
    """Return a record with each requested language under the user's code, or what is wrong.

    A requested language that is missing is null, so that the record is counted as empty.
    """
    translation = dict(texts)
    requested_texts: dict[str, str | None] = {}
    for language in requested:
        codes = [language] if language in texts else codes_for(language, list(texts), requested)
        if len(codes) > 1:
            return (
                f"{language!r} may mean {' or '.join(codes)}. Give the whole code to --source-lang "
                "or --target-lang"
            )
        requested_texts[language] = translation.pop(codes[0], None) if codes else None
    return {TRANSLATION: requested_texts | translation}
