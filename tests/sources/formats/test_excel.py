"""A workbook gives the records of its CSV, and no sheet is left out in silence."""

import io
import zipfile
from datetime import date, datetime

import openpyxl
import pytest
import xlsxwriter
from support import auto_tokenizer
from support.reading import INPUTS, records_by_split, records_of, save_files

import prepkit

HEADER = ["text", "label"]
ROWS = [["Lovely soup", "good"], ["Cold chips", "bad"]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
MORE = [HEADER, ["Warm bread", "good"]]
NOTES = [["Collected in May"], ["Ask Ana about the label"]]


def workbook(folder, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "d.xlsx")
    return folder


def test_a_sheet_is_stored_as_its_table_would_be(build):
    output = build("classify", INPUTS / "two_reviews.xlsx", "bert")
    expected = auto_tokenizer("bert")([text for text, _ in ROWS]).input_ids
    assert (output.columns["input_ids"], output.columns["labels"]) == (expected, [1, 0])


def test_every_kind_of_cell_becomes_text(tmp_path, caplog):
    with xlsxwriter.Workbook(tmp_path / "d.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["text", 3.0, 0.1 + 0.2, 1234567890123, True, "007", "a\r\nb"])
        sheet.write("A8", 7, book.add_format({"num_format": "000"}))
        as_date = book.add_format({"num_format": "d/m/yy"})
        sheet.write_datetime("A9", date(2024, 1, 2), as_date)
        sheet.write_datetime("A10", datetime(2024, 1, 2, 3, 4), as_date)
        sheet.write_formula("A11", '=UPPER("x")', None, "X")
        sheet.write_rich_string("A12", "so ", book.add_format({"bold": True}), "bold")
        sheet.write_formula("A13", "=NA()", None, "#N/A")
        sheet.write("B13", 0)
    assert [record["text"] for record in records_of(tmp_path, "lm")] == [
        *("3", "0.3", "1234567890123", "TRUE", "007", "a\nb", "007"),
        *("2024-01-02", "2024-01-02 03:04:00", "X", "so bold", ""),
    ]
    assert "cells that show an error" in caplog.text


@pytest.mark.parametrize("writer", ["openpyxl", "xlsxwriter"])
def test_a_formula_that_was_never_calculated_is_not_read_as_empty_or_0(tmp_path, writer):
    rows = [HEADER, *ROWS, ["Fine tea", "=B2"]]
    if writer == "openpyxl":
        workbook(tmp_path, Sheet1=rows)
    else:
        with xlsxwriter.Workbook(tmp_path / "d.xlsx") as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    with pytest.raises(prepkit.InputError, match="sheet 'Sheet1', row 4: the formula in B4 has"):
        records_of(tmp_path, "classify")


@pytest.mark.parametrize("slice_bytes", [16, 1 << 20])
def test_empty_rows_and_columns_make_no_difference(tmp_path, slice_bytes):
    rows = [[], [None, *HEADER], [None, *ROWS[0]], [], [" "], [None, *ROWS[1]]]
    records = records_of(
        workbook(tmp_path, Empty=[], DatasetOptions=rows), "classify", None, slice_bytes
    )
    assert records == [{"column_1": ""} | record for record in RECORDS]


def test_a_stored_size_that_is_too_small_loses_no_row(tmp_path):
    book = openpyxl.Workbook()
    for row in [HEADER, *ROWS]:
        book.active.append(row)
    book.save(whole := io.BytesIO())
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "d.xlsx", "w") as new:
        assert b'ref="A1:B3"' in old.read("xl/worksheets/sheet1.xml")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:B3"', b'ref="A1:B2"'))
    assert records_of(tmp_path, "classify") == RECORDS


def test_sheets_of_data_are_all_read_and_one_of_notes_is_named(tmp_path, caplog):
    workbook(tmp_path, Notes=NOTES, May=[HEADER, *ROWS], June=[row[::-1] for row in MORE])
    assert records_of(tmp_path, "classify") == [*RECORDS, {"text": "Warm bread", "label": "good"}]
    assert "the sheet 'Notes' is left out" in caplog.text
    assert records_of(tmp_path, "classify", records="May") == RECORDS
    with pytest.raises(prepkit.InputError, match=r"no sheet 'Mai' with data. Did you mean 'May'"):
        records_of(tmp_path, "classify", records="Mai")


def test_a_sheet_of_data_with_a_fault_is_not_taken_for_notes(tmp_path):
    workbook(tmp_path, May=[HEADER, *ROWS], June=[["Reviews of June"], *MORE])
    with pytest.raises(prepkit.InputError, match="sheet 'June', row 1: this looks like a title"):
        records_of(tmp_path, "classify")


def test_a_sheet_named_test_is_held_out(tmp_path):
    workbook(tmp_path, Notes=NOTES, Train=[HEADER, *ROWS], Test=MORE)
    splits = records_by_split(tmp_path, "classify", ["d.xlsx"])
    assert splits == {"train": RECORDS, "test": [{"text": "Warm bread", "label": "good"}]}


def test_the_advice_on_a_title_gives_the_rows(build, tmp_path):
    workbook(tmp_path, Sheet=[["Reviews"], [], HEADER, *ROWS])
    output = build.following_advice("classify", tmp_path / "d.xlsx", "bert")
    assert output.columns == build("classify", RECORDS, "bert").columns


def test_a_sheet_with_no_header_takes_columns(tmp_path):
    workbook(tmp_path, Sheet=ROWS, Empty=[])
    assert records_of(tmp_path, "classify", columns=["text,label"]) == RECORDS


def test_a_row_of_totals_is_malformed(tmp_path):
    workbook(tmp_path, Sheet=[HEADER, ["a", 1.5], ["b", 2], ["Total", 3.5]])
    with pytest.raises(prepkit.InputError, match="row 4: it looks like a row of totals"):
        records_of(tmp_path, "classify")


def test_a_workbook_beside_other_data_is_listed_as_left_out(tmp_path, caplog):
    save_files(workbook(tmp_path, Sheet=NOTES), {"~$d.xlsx": "lock", "a.csv": "text\nhello\n"})
    assert records_of(tmp_path, "lm") == [{"text": "hello"}]
    assert "Left out 1 file that is not data" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("d.xlsx", "is not an Excel workbook"), ("d.xls", "Save it as .xlsx")]
)
def test_what_is_no_workbook_says_how_to_save_it(tmp_path, name, message):
    with pytest.raises(prepkit.InputError, match=message):
        records_of(save_files(tmp_path, {name: b"\xd0\xcf\x11\xe0"}), "classify", [name])
