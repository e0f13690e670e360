"""A file as people really save it gives the batches of a clean one, or a clear error."""

import bz2
import csv
import gzip
import io
import lzma
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt import DataError, LoaderWarning, TableSource

from ...helpers import assert_same, corpus_files, epoch, load, require

pytestmark = pytest.mark.usefixtures("pyarrow")
HEADER = ["name", "count", "price", "sold", "day"]
ROWS = [
    ["Zoë, the first", "1200", "1234.5", "true", "2024-03-25"],
    ['say "NA"\ntwice; now', "-7", "", "false", "2024-01-02"],
    ["NA", "0", "0.125", "true", "1969-12-31"],
    ["", "3", "-2e3", "false", "2000-02-29"],
]
DAYS = np.array([row[4] for row in ROWS], "M8[us]")
EXPECTED = [
    [row[0] or None for row in ROWS],
    np.int64([1200, -7, 0, 3]),
    np.float64([1234.5, np.nan, 0.125, -2000]),
    np.array([True, False, True, False]),
    DAYS.view(np.int64),
]


def written(rows=ROWS, header=(HEADER,), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([*header, *rows])
    return text.getvalue()


def changed(place, cells, **dialect):
    return written(
        [[*r[:place], c, *r[place + 1 :]] for r, c in zip(ROWS, cells, strict=True)], **dialect
    )


def dated(form):
    return changed(4, [day.strftime(form) for day in DAYS.tolist()])


def zipped(data):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("inner.csv", data)
    return archive.getvalue()


RUSSIAN = "\u043c\u043e\u0441\u0442"
CLEAN = written()
SAVED = {
    "clean": CLEAN,
    **{f"delimiter {mark!r}": written(delimiter=mark) for mark in ";\t|"},
    "declared delimiter": "sep=:\n" + written(delimiter=":"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "decimal commas": changed(2, ["1.234,5", "", "0,125", "-2e3"], delimiter=";"),
    "quoted decimal commas": changed(2, ["1234,5", "", "0,125", "\u22122000"]),
    "thousands": changed(1, ["1,200", "-7", "0", "+3"]),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CRLF between rows only": written(lineterminator="\r\n"),
    "no last line end": CLEAN.rstrip(),
    "titles": "Sales, by name\n# made today\n\n" + CLEAN,
    "padded title": written(header=[["Sales", "", "", "", ""], [""] * 5, HEADER]),
    "empty rows": written([[], ROWS[0], [""] * 5, *ROWS[1:], ["  "], []]),
    "trailing delimiters": written([[*row, ""] for row in ROWS]),
    "some trailing delimiters": written([[*ROWS[0], "", ""], *ROWS[1:]], header=[[*HEADER, ""]]),
    "spaces": CLEAN.replace(",true,", " , true ,  ").replace('\n"', '\n  "').replace('",', '" , '),
    "header in capitals": written(header=[[f" {name.upper()} " for name in HEADER]]),
    **{
        f"booleans {yes}": changed(3, [yes, no] * 2)
        for yes, no in (("TRUE", "False"), ("Yes", "no"), ("t", "f"))
    },
    **{
        f"missing {word}": changed(2, ["1234.5", word, ".125", "-2000."])
        for word in ("NA", "null", "#N/A", "NaN", "-")
    },
    **{
        f"dates {form}": dated(form)
        for form in (
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d %b %Y",
            "%B %d, %Y",
            "%Y-%m-%dT02:00:00+02:00",
            "%m/%d/%Y 12:00 AM",
        )
    },
    **{
        pack.__module__: pack(CLEAN.encode())
        for pack in (gzip.compress, bz2.compress, lzma.compress, zipped)
    },
}


@pytest.fixture
def read(tmp_path):
    def read(content, fields="x", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        source = TableSource(path, fields, **options)
        return source.column(0) if isinstance(fields, (str, int)) else epoch(load(source, 3))

    return read


def assert_columns(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, list):
            assert ours == theirs
        else:
            assert_same(ours, theirs)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_reads_as_the_clean_one(read, name):
    assert_columns(read(SAVED[name], HEADER), EXPECTED)
    assert_columns(read(SAVED[name], list(range(5))), EXPECTED)


@pytest.mark.parametrize("title", ["", "A title\n"])
def test_without_a_header_columns_go_by_position(read, title):
    assert_columns(read(title + written(header=()), [0, "1", 2, -2, 4]), EXPECTED)
    with pytest.raises(DataError, match=r"'name'.*no header.*0 to 4"):
        read(title + written(header=()), "name")


NUL = "\0" * (sys.version_info >= (3, 11))  # which Python's csv could not write before
CELLS = st.text(f'ab ,;"\n\t\r{NUL}é', max_size=4).map(lambda text: f"{text}z{text}")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_quoted_text_is_what_pythons_csv_wrote(read, rows, mark):
    content = written(rows, [["x", "y"]], delimiter=mark, quoting=csv.QUOTE_ALL)
    assert read(content, ["x", "y"]) == list(map(list, zip(*rows, strict=True)))


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["042.0", "250.1"],
        ["192.168.100.200", "172.217.169.110"],
        ["+4915112345678", "12"],
        ["2310009E13"],
        ["NA", "null", "None", "word"],
        ["F", "F"],
        ["no", "no"],
        ["12345678901234567890123", "1"],
        ["1.2.3", "2.0.1"],
        ["0x10", "0x11"],
        ["12:30", "13:00"],
        ["a", "b", "1"],
        ["x", "x;y", "a|b"],
    ],
)
def test_text_stays_text(read, cells):
    assert read("\n".join(["x", *cells])) == cells


def test_text_between_tabs_may_hold_bare_quotes(read):
    assert read('x\ty\n"Hi" he said\t1\n5" nail\t2\n') == ['"Hi" he said', '5" nail']


def test_a_title_that_holds_a_columns_name(read):
    assert read("Mood,,\nuser,text,mood\nann,good,pos\nbob,mood,neg\n", "mood") == ["pos", "neg"]


def test_an_integer_is_a_position_whatever_the_header_says(read):
    content = "1,2,3,label\n10,20,30,7\n"
    features, label = read(content, [range(3), 3], header=True)
    assert (features.tolist(), label.tolist()) == ([[10, 20, 30]], [7])
    assert read(content, "3", header=True).tolist() == [30]


def test_a_short_header_is_no_title(read):
    assert read("name,\nfoo,1\nbar,0\n", 0, header=True) == ["foo", "bar"]
    assert read("x\n1,5\n2,5\n", 0, header=True, decimal=",").tolist() == [1.5, 2.5]


def test_a_quoted_empty_cell_is_a_row(read):
    assert_same(read('x\n1.5\n""\n\n2.5\n').numpy(), [1.5, np.nan, 2.5])


def test_a_long_whole_number_with_a_point_is_exact(read):
    assert read("x\n9007199254740993.0\n", dtypes={"x": int}).tolist() == [2**53 + 1]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("first\nfoo,1\nbar,0\n", {"header": False}, "Line 1 .* 1 cell"),
        ("hello\nfoo, bar\nbaz, qux\n", {}, "Line 1 .* 1 cell"),
        ("1,a;b\n0,c;d\n", {}, "delimiter="),
    ],
)
def test_no_row_is_lost_or_cut_for_a_position(read, content, options, words):
    with pytest.raises(DataError, match=words):
        read(content, 0, **options)


def test_one_column_of_decimal_commas(read):
    assert read("x\n1,5\n2,25\n").tolist() == [1.5, 2.25]


def test_whole_numbers_with_gaps_are_floats_unless_filled(read):
    content = "x,y\n1,a\n,b\n"
    assert_same(read(content).numpy(), [1, np.nan])
    assert_same(read(content, fill={"x": -1}).numpy(), [1, -1])
    assert_same(read(content, fill={"X": 9}, dtypes={"x": "u1"}).numpy(), np.uint8([1, 9]))
    assert read(content, dtypes={"x": str}) == ["1", None]


@pytest.mark.parametrize(
    ("content", "field", "words", "settled", "expected"),
    [
        (
            "x\n01/02/1970\n",
            "x",
            "line 2.*day or its month.*dtypes",
            {"dtypes": {"x": "%d/%m/%Y"}},
            [31 * 86_400_000_000],
        ),
        (
            "x\n13/01/70\n",
            "x",
            "no century.*dtypes",
            {"dtypes": {"x": "%d/%m/%y"}},
            [12 * 86_400_000_000],
        ),
        ("x;y\n1,234;a\n", "x", "'1,234'.*decimal=", {"decimal": ","}, [1.234]),
        ("x;y\n1.234;a\n", "x", "'1.234'.*decimal=", {"decimal": ","}, [1234]),
        ("0,1,2\n5,6,7\n", 0, "header=", {"header": True}, [5]),
        (
            "x\n1\n2\nthree\n",
            "x",
            r"line 4: 'three'.*dtypes=\{'x': str\}",
            {"dtypes": {"x": str}},
            ["1", "2", "three"],
        ),
        ("x,y\ntrue,1\n,2\n", "x", "line 3.*fill=", {"fill": {"x": False}}, [True, False]),
        ("x y\n1 2\n", "x", "'x y'", {"delimiter": " "}, [1]),
    ],
)
def test_what_is_in_doubt_names_the_argument_that_settles_it(
    read, content, field, words, settled, expected
):
    with pytest.raises(DataError, match=words):
        read(content, field)
    got = read(content, field, **settled)
    assert (got if isinstance(got, list) else got.tolist()) == expected


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ('T\n\nx,y\n1,"a\nb"\n\n2,b,c\n3,d\n', {}, "Line 7 of .*data.csv.* 3 cell.*header has 2"),
        ("x,y\n1,a\n2\n", {}, "Line 3 .* 1 cell"),
        ('x,y\n1,"a\n2,b\n', {}, "Line 2 .*quote"),
        ('x,y\n1,"a\n2,"b\n3,c\n', {}, "Line 2 .*quote"),
        ("x;y\n1,5;a\n2.5;b\n3,5;c\n", {}, "line 3.*one decimal mark"),
        ("x\n2024-02-30\n2024-01-01\n", {}, "line 2.*not a date"),
        ("x,y\n9007199254740993,a\n,b\n", {}, "line 2.*cannot hold"),
        ("x\n1\n300\n", {"dtypes": {"x": "u1"}}, "line 3.*uint8 cannot hold 300"),
        ("x\n1.5\n", {"dtypes": {"x": int}}, "cannot hold 1.5"),
        ("xx,y\n1,2\n", {}, "no such column. It has 'xx', 'y'"),
        ("x,x\n1,2\n", {}, "2 columns"),
        ("X,English\nSource,web\n\ntext,x\nhi,en\n", {}, "Line 1 .* header, and so could line 4"),
        ("x\n1e400\n", {}, "cannot hold 1e400"),
        ("x;v\n1,234;1.2\n", {}, "decimal="),
        (bytes(range(256)), {}, "encoding="),
        ("x\n1\n", {"segment_by": "y"}, "segment_by names 'y'"),
        ("\n \n", {}, "is empty"),
        ("x\né\n".encode() + b"\xe9\n", {}, "line 3 is not valid utf-8.*encoding="),
        (gzip.compress(b"x\n1\n", mtime=0)[:-6], {}, "cut short"),
        (b"SQLite format 3\0", {}, "SQLSource"),
        ("x\n1\n", {"dtypes": {"y": int}}, "dtypes names 'y'"),
    ],
)
def test_bad_files(read, content, options, words):
    with pytest.raises(DataError, match=words):
        read(content, **options)


@pytest.mark.parametrize(
    "wrong", [{"header": 0}, {"delimiter": "ab"}, {"decimal": ";"}, {"encoding": "nope"}]
)
def test_wrong_arguments(read, wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        read("x\n1\n", **wrong)


def test_a_header_alone_gives_no_batches_and_a_total_a_warning(read):
    assert read("x,y\n", ["x", "y"]) == []
    with pytest.warns(LoaderWarning, match="'Total'"):
        read("name,x\na,1\nTotal,1\n")


@pytest.mark.corpus
@pytest.mark.parametrize("path", corpus_files("csv"), ids=lambda path: path.name)
def test_the_corpus_equals_pandas_reading(path):
    named = path.name.startswith("deeprank")
    pandas = require("pandas")
    exact = {"float_precision": "round_trip"} if pandas.__version__ < "3" else {}
    frame = pandas.read_csv(path, header=0 if named else None, **exact)
    fields = [n if str(name).startswith("Unnamed") else name for n, name in enumerate(frame)]
    expected = [c.tolist() if c.dtype.kind == "O" else c.to_numpy() for _, c in frame.items()]
    assert_columns(epoch(load(TableSource(path, fields), 1000)), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["BMI,x\n1,é\n", "MZ\x1fx\n1\x1fa\n", "n,x\n" + "1234.5,6789\n" * 30_000 + "1,é\n"],
    ids=["like a bitmap", "control characters", "digits, and an accent late"],
)
def test_the_encoding_is_found_whatever_the_text_looks_like(read, text, encoding, recwarn):
    delimiter = "\x1f" if "\x1f" in text else ","
    got = read(text.encode(encoding), delimiter=delimiter, dtypes={"x": str})
    assert got == [line.split(delimiter)[1] for line in text.split("\n")[1:-1]]
    assert len(recwarn) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize(
    ("word", "encoding"), [("Müller", "cp1252"), ("Müller", "mac_roman"), (RUSSIAN, "cp1251")]
)
def test_windows_1252_is_never_chosen_in_silence(read, word, encoding):
    content = f"x\n{word}\n".encode(encoding)
    with pytest.warns(LoaderWarning, match=r"data\.csv.*Windows-1252.*encoding="):
        assert read(content) == [word.encode(encoding).decode("cp1252")]
    assert read(content, encoding=encoding) == [word]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_bom_and_no_last_newline(read, encoding):
    assert read("id,x\n1,東京".encode(encoding)) == ["東京"]
