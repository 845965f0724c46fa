"""TMX and XLIFF (1.2 and 2), read as a stream of translation units."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from prepkit.errors import InputError
from prepkit.sources.formats.languages import UNDECLARED, translation_fields
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Record, too_long
from prepkit.sources.storage.streams import open_bytes

XML_FORMATS = ("tmx", "xliff")

_UNIT_TAGS = {"tmx": ("tu",), "xliff": ("trans-unit", "segment")}
# These hold or stand for the markup of the original document, which is no part of the text.
_CODE_TAGS = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}
_UNTRANSLATED_STATES = ("new", "needs-translation")
_BLOCK_BYTES = 1 << 16
_MAX_DEPTH = 100
_SAMPLED_UNITS = 1000


class _Unit(NamedTuple):
    """The element of one translation."""

    line: int
    element: Element
    inherited: dict[str, str]  # the attributes of the header and of the elements around it


class _UnitParser:
    """Parses XML a block at a time, and keeps only the units that it has not yet handed over."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._units: list[_Unit] = []
        self._builder: TreeBuilder | None = None  # while inside a unit
        self._unit_line = 0
        self._depth_in_unit = 0
        self._inherited: list[dict[str, str]] = [{}]  # for each open element outside a unit
        self._bytes_since_unit = 0
        # A file with --encoding arrives as UTF-8, whatever it declares.
        self._parser = expat.ParserCreate("utf-8" if file.encoding else None)
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._text
        self._parser.EntityDeclHandler = self._refuse_entity
        self._parser.SkippedEntityHandler = self._refuse_entity

    def _where(self) -> str:
        return f"{self._file.path}, line {self._parser.CurrentLineNumber}"

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        # An entity can name another file, or expand without limit.
        raise InputError(
            f"{self._where()}: prepkit does not expand XML entities such as &{name};. Write their "
            "text in their place."
        )

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if len(self._inherited) + self._depth_in_unit > _MAX_DEPTH:
            raise InputError(f"{self._where()}: the XML is nested too deeply.")
        if len(self._inherited) == 1 and tag != self._file.format:
            raise InputError(
                f"{self._where()}: this is not {self._file.format.upper()}, as it starts with "
                f"<{name}>."
            )
        if self._builder is None and tag in _UNIT_TAGS[self._file.format]:
            self._builder = TreeBuilder()
            self._unit_line = self._parser.CurrentLineNumber
        if self._builder is not None:
            self._builder.start(tag, attributes)
            self._depth_in_unit += 1
            return
        if tag == "header":  # that of TMX is beside the units, and not around them
            self._inherited[-1] = self._inherited[-1] | attributes
        self._inherited.append(self._inherited[-1] | attributes)

    def _end(self, name: str) -> None:
        if self._builder is None:
            self._inherited.pop()
            return
        element = self._builder.end(name.rpartition(":")[2])
        self._depth_in_unit -= 1
        if self._depth_in_unit == 0:
            self._units.append(_Unit(self._unit_line, element, self._inherited[-1]))
            self._builder = None
            self._bytes_since_unit = 0

    def _text(self, text: str) -> None:
        if self._builder is not None:
            self._builder.data(text)

    def feed(self, block: bytes) -> list[_Unit]:
        """Return the units that a block completes. An empty block ends the file."""
        if self._builder is not None:
            self._bytes_since_unit += len(block)
        if self._bytes_since_unit > MAX_RECORD_BYTES:
            raise too_long(f"{self._file.path}, line {self._unit_line}")
        try:
            self._parser.Parse(block, not block)
        except InputError:
            raise
        except expat.ExpatError as error:
            raise InputError(
                f"{self._file.path}, line {error.lineno}: the XML is broken or cut short "
                f"({expat.ErrorString(error.code)}). Fix the file there, or give --encoding if it "
                "is not in the encoding that it declares."
            ) from error
        except (ValueError, LookupError) as error:  # expat knows few encodings
            raise InputError(
                f"{self._where()}: its encoding cannot be read as declared ({error}). Name it "
                "with --encoding."
            ) from error
        units = self._units
        self._units = []
        return units


def _units(file: File) -> Iterator[_Unit]:
    parser = _UnitParser(file)
    with open_bytes(file) as stream:
        while block := stream.read(_BLOCK_BYTES):
            yield from parser.feed(block)
    yield from parser.feed(b"")


def _inline_text(element: Element) -> str:
    """Return the text that an element inside a segment stands for."""
    attributes = element.attrib
    if element.tag == "cp":  # a character that XML cannot hold
        return chr(int(attributes.get("hex", ""), 16))
    if attributes.get("mtype") == "x-sdl-deleted":  # a tracked change
        return ""
    if element.tag not in _CODE_TAGS:
        return _plain_text(element)
    is_line_break = not {"lb", "xlf:lb"}.isdisjoint(attributes.values())
    return attributes.get("equiv-text", attributes.get("equiv", "\n" if is_line_break else ""))


def _plain_text(segment: Element) -> str:
    pieces = [segment.text or ""]
    for child in segment:
        pieces += [_inline_text(child), child.tail or ""]
    return "".join(pieces)


def _tmx_texts(unit: _Unit) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    for variant in unit.element.iterfind("tuv"):
        code = variant.get("xml:lang") or variant.get("lang") or UNDECLARED  # TMX 1.1 has `lang`
        if code in texts:
            raise ValueError(f"it has two texts in {code}")
        segment = variant.find("seg")
        texts[code] = None if segment is None else _plain_text(segment)
    return texts


def _source_code(unit: _Unit) -> str | None:
    attributes = unit.inherited | unit.element.attrib
    code = next(filter(None, map(attributes.get, ("srclang", "source-language", "srcLang"))), None)
    return None if code == "*all*" else code


def _xliff_texts(unit: _Unit) -> dict[str, str | None]:
    attributes = unit.inherited | unit.element.attrib
    source = unit.element.find("source")
    target = unit.element.find("target")
    source_code = _source_code(unit)
    target_code = attributes.get("target-language") or attributes.get("trgLang")
    if source is None or source_code is None:
        raise ValueError("it has no source, or its file does not give the source's language")
    target_text = None
    if target is not None:
        target_code = target_code or target.get("xml:lang")
        # Tools fill an untranslated target with a copy of the source.
        if attributes.get("translate") != "no" and target.get("state") not in _UNTRANSLATED_STATES:
            target_text = _plain_text(target)
    if target_code in (None, source_code):
        target_code = UNDECLARED
    return {source_code: _plain_text(source), str(target_code): target_text}


def _texts_or_problem(file: File, unit: _Unit) -> dict[str, str | None] | str:
    try:
        return _tmx_texts(unit) if file.format == "tmx" else _xliff_texts(unit)
    except (ValueError, OverflowError) as error:
        return str(error)


def read_translation_units(file: File) -> Iterator[Record]:
    origin = Origin(file.path)
    for unit in _units(file):
        texts = _texts_or_problem(file, unit)
        payload = texts if isinstance(texts, str) else translation_fields(texts, file.languages)
        yield Record(payload, origin, unit.line)


def languages_in(file: File) -> tuple[str | None, list[str]]:
    """Return the source language that a file declares, and all the codes of its first units."""
    source_code = None
    codes: dict[str, None] = {}
    for unit in islice(_units(file), _SAMPLED_UNITS):
        source_code = source_code or _source_code(unit)
        texts = _texts_or_problem(file, unit)
        if not isinstance(texts, str):
            codes |= dict.fromkeys(texts)
    return source_code, list(codes)
