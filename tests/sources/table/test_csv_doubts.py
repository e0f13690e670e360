"""CSV files whose columns, first lines or quotes could be read in two ways."""

import csv
import io

import numpy as np
import pytest

from dali_adapt import DataError, LoaderWarning, TableSource

from ...helpers import require

pytestmark = [
    pytest.mark.usefixtures("pyarrow"),
    pytest.mark.filterwarnings("error::dali_adapt.LoaderWarning"),
]


@pytest.fixture
def read(tmp_path):
    def read(content, field, *others, **options):
        (path := tmp_path / "data.csv").write_text(content)
        got = TableSource(path, [field, *others], **options).column(field)
        return got if isinstance(got, list) else got.tolist()

    return read


def lines(mark, *rows):
    text = io.StringIO()
    csv.writer(text, delimiter=mark, lineterminator="\n").writerows(rows)
    return text.getvalue()


WEIGHTS = [("w", "labels"), ("1.234", "1,2"), ("2.500", "3"), ("3.125", "4,17")]


@pytest.mark.parametrize("mark", ",\t|")
def test_label_lists_do_not_make_thousands_of_another_column(read, mark):
    content, weights = lines(mark, *WEIGHTS), [1.234, 2.5, 3.125]
    assert read(content, "w", "labels", dtypes={"labels": str}) == weights
    with pytest.raises(DataError, match=r"line 2.*'1.234'.*decimal="):
        read(content, "w")
    assert read(content, "w", decimal=".") == weights


def test_between_semicolons_they_may_be_numbers(read):
    with pytest.warns(LoaderWarning, match="'1.234'.*'1,2'.*decimal="):
        assert read(lines(";", *WEIGHTS), "w") == [1234, 2500, 3125]
    assert read(lines(";", *WEIGHTS), "w", decimal=",") == [1234, 2500, 3125]
    assert read(lines(";", *WEIGHTS), "w", decimal=".") == [1.234, 2.5, 3.125]


@pytest.mark.parametrize("mark", ";\t")
@pytest.mark.parametrize("number", ["-1,5", "3,05", "1.234,5"])
def test_a_comma_that_no_list_has_settles_the_file(read, mark, number):
    assert read(lines(mark, ("w", "v"), ("1.234", number)), "w") == [1234]


def test_label_lists_alone(read):
    content = "text\tlabels\na\t3\nb\t4,17\n"
    with pytest.warns(LoaderWarning, match="'4,17' .* could be a list.*dtypes="):
        assert read(content, "labels") == [3, 4.17]
    assert read(content, "labels", dtypes={"labels": str}) == ["3", "4,17"]
    assert read(content.replace("4,17", "61,5"), "labels") == [3, 61.5]


def test_addresses_say_nothing_of_the_decimal_mark(read):
    assert read("w\tip\n1.234\t192.168.100.200\n", "w") == [1.234]


@pytest.mark.parametrize("mark", ",\t")
def test_a_file_does_not_get_two_decimal_marks(read, mark):
    content = lines(mark, ("w", "labels"), ("0.5", "3"), ("1.25", "1,2"))
    assert read(content, "w") == [0.5, 1.25]
    with pytest.raises(DataError, match=r"line 3: '1,2' could be a number or a list.*dtypes="):
        read(content, "labels")
    assert read(content, "labels", dtypes={"labels": str}) == ["3", "1,2"]
    assert read(content, "labels", dtypes={"labels": float}) == [3, 1.2]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_the_numbers_that_pandas_gives_columns_are_names(read, width, index):
    values = np.arange(3 * width).reshape(3, width) + 0.5
    content = require("pandas").DataFrame(values).to_csv(index=index)
    for place in range(width):
        assert read(content, str(place)) == values[:, place].tolist()
    if index:
        assert read(content, 1) == values[:, 0].tolist()


def test_years_are_a_header(read):
    content = "country,2019,2020\nChad,5,6\nPeru,7,8\n"
    assert (read(content, 0), read(content, 2), read(content, "2019")) == (
        ["Chad", "Peru"],
        [6, 8],
        [5, 7],
    )


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ("400,410,420\n5,3,9\n1,1,2\n", 0),
        ("0,1\n0.5,0.25\n", 0),
        ("1,2\n5,3\n", "1"),
        ("text,label\nfine,pos\ngood,pos\nbad,neg\npoor,neg\n", 0),
        ("text,label\n", 0),
    ],
)
def test_a_first_line_that_may_be_a_header_is_warned_of(read, content, field):
    with pytest.warns(LoaderWarning, match="Line 1 .*header=True or header=False"):
        as_a_row = read(content, field)
    assert as_a_row == read(content, field, header=False)
    assert len(read(content, field, header=True)) == len(as_a_row) - 1


@pytest.mark.parametrize("upper", ["Details,,Values,", "Details,Details,Values,Values"])
def test_the_lower_of_two_headers_has_the_names(read, upper):
    content = f"{upper}\nid,name,weight,dose\n1,Anna,61.5,2.5\n2,Bo,70,1\n"
    assert read(content, 1) == read(content, "name") == ["Anna", "Bo"]


@pytest.mark.parametrize("units", [",kg,mg", ",-,-"])
def test_a_line_of_units_is_no_row_in_silence(read, units):
    content = f"name,weight,dose\n{units}\nAnna,61.5,2.5\nBo,70,1\n"
    for field in ("name", 0):
        with pytest.warns(LoaderWarning, match="Line 2 .*second header"):
            assert read(content, field)[-2:] == ["Anna", "Bo"]


def test_a_total_after_an_empty_cell(read):
    with pytest.warns(LoaderWarning, match="last line .*'Total'"):
        assert read("id,name,x\n1,a,2\n2,b,3\n,Total,5\n", "x") == [2, 3, 5]


def test_the_last_column_is_not_the_one_after_a_trailing_delimiter(read):
    content = "x,label,\n0.5,1,\n0.25,0,\n"
    assert (read(content, -1), read(content, -2, -1)) == ([1, 0], [0.5, 0.25])
    with pytest.warns(LoaderWarning, match="position -2 counts the empty column"):
        assert read(content, -2) == [1, 0]
    with pytest.warns(LoaderWarning, match="position -1 skips the empty column"):
        assert read(content.partition("\n")[2], -1) == [1, 0]


@pytest.mark.parametrize("mark", "\t|")
@pytest.mark.parametrize(
    "rows",
    [
        [('"great movie', "0"), ("plain", "1"), ('screen is 15"', "1"), ("last", "0")],
        [("plain", "1"), ('"', "0"), ('"', "1"), ("last", "0")],
        [('"Hello', '"Hallo'), ('world"', 'Welt"'), ("yes", "ja")],
        [('"one', 'two"'), ("three", "four"), ("five", "six")],
        [("plain", "1")] * 300 + [('"late', "0"), ('15"', "1")],
    ],
)
def test_bare_quotes_do_not_merge_rows(read, rows, mark):
    content = "".join(f"{mark.join(row)}\n" for row in [("a", "b"), *rows])
    assert read(content, "a") == [row[0] for row in rows]


@pytest.mark.parametrize("text", ["a\tb", "a\nb", "a\tb\nc", 'a\t"b"\n\nc\td'])
def test_a_quoted_cell_between_tabs_stays_one(read, text):
    assert read(lines("\t", ("a", "b"), ("x", 1), (text, 0), ("y", 1)), "a") == ["x", text, "y"]


def test_quotes_that_could_be_either(read, tmp_path):
    with pytest.raises(DataError, match=r"Lines 2 to 3 .*read_csv\(path, sep='\\t', quoting=3\)"):
        read('a\tb\n"one\tx\ntwo"\ty\n', "a")
    frame = require("pandas").read_csv(tmp_path / "data.csv", sep="\t", quoting=3)
    assert TableSource(frame, "a")[:] == ['"one', 'two"']


@pytest.mark.parametrize("mark", " ,;\t")
def test_write_table_of_r(read, mark):
    content = '"x"_"kind"\n"1"_0.5_"a b"\n"2"_NA_"c"\n"3"_2_"c"\n'.replace("_", mark)
    assert read(content, "x", fill={"x": -1}) == [0.5, -1, 2]
    assert read(content, "kind") == read(content, 2) == ["a b", "c", "c"]
    assert read('"x"\n"a"_0.5\n"b"_1\n'.replace("_", mark), "x") == [0.5, 1]


def test_row_names_without_quotes(read):
    content = "s1\ts2\nTP53\t5\t6\nEGFR\t7\t8\n"
    with pytest.warns(LoaderWarning, match="names of rows.*Give every column a name"):
        assert read(content, "s1") == [5, 7]
    assert read(f"gene\t{content}", "s1") == [5, 7]
    with pytest.raises(DataError, match=r"Line 2 .* 3 cell.*give every column a name"):
        read("id,price\n1,2,5\n2,3,5\n", "price")


@pytest.mark.parametrize("mark", " ,\t")
@pytest.mark.parametrize("form", ["%.18e", "%g"])
@pytest.mark.parametrize("names", [["x"], ["x", "y", "z"]])
def test_savetxt_of_numpy(read, mark, form, names):
    values, text = np.arange(3 * len(names)).reshape(3, -1) - 1.5, io.StringIO()
    np.savetxt(text, values, form, mark, header=mark.join(names))
    for place, name in enumerate(names):
        assert read(text.getvalue(), name) == values[:, place].tolist()
        assert read(text.getvalue(), place) == values[:, place].tolist()


def test_a_name_may_keep_its_hash(read):
    assert read("# x,y\n1,2\n", "# x") == [1]
    assert read("#x,x\n1,2\n", "x") == [2]
    assert read("# x,y\nx,y\n1,2\n", "x", "y") == [1]


def test_lines_with_spaces_stay_text(read):
    assert read("tokens\n1 2 3\n4 5 6\n", "tokens") == ["1 2 3", "4 5 6"]
    assert read("# of items\n1 234 567\n2 345 678\n", 0) == [1234567, 2345678]


def test_a_time_of_day_counts_from_midnight(read):
    assert read("at\n01:00\n", "at", dtypes={"at": "%H:%M"}) == [3_600_000_000]
    assert read("at\n1:00:00.5 PM\n", "at", dtypes={"at": "%I:%M:%S.%f %p"}) == [46_800_500_000]


@pytest.mark.parametrize("other", ["0.5", "1e3"])
def test_a_long_whole_number_beside_floats_is_not_rounded(read, other):
    content = f"x\n{other}\n{2**53 + 1}\n"
    for dtypes in (None, {"x": int}):
        with pytest.raises(DataError, match=f"line 3.*{2**53 + 1} would be rounded"):
            read(content, "x", dtypes=dtypes)
    assert read(content, "x", dtypes={"x": str})[1] == str(2**53 + 1)
    assert read(content, "x", dtypes={"x": float})[1] == 2**53
    assert read(f"x\n{other}\n1234567890123456800\n", "x")[1] == 1.2345678901234568e18


@pytest.mark.parametrize("above", ["", "a,b\n"])
@pytest.mark.parametrize("row", ["\uff11\uff12,3", "\uff11\uff0e\uff15,\uff12", "\u0661,\u0662"])
def test_a_row_with_other_digits_is_no_header(read, row, above):
    content = f"{above}{row}\n4,5\n6,7\n"
    with pytest.raises(DataError, match=f"line {1 + bool(above)}: .* full-width digits.*str"):
        read(content, 0)
    assert read(content, 0, dtypes={0: str}) == [row.partition(",")[0], "4", "6"]


def test_readings_that_look_like_years_stay_a_row(read):
    content = "2048,2050\n1024,3000\n500,4000\n"
    with pytest.warns(LoaderWarning, match="Line 1 .*header of numbers"):
        assert read(content, 0) == [2048, 1024, 500]
    assert read(content, "2048") == [1024, 500]
    assert read("2019,2020,2021\n1024,3000,5\n", 0) == [1024]


def test_dates_above_numbers_are_a_header(read):
    assert read("land,2020-01-22,2020-01-23\nChad,1,2\nPeru,3,4\n", 0) == ["Chad", "Peru"]
    assert read("Chad,2020-01-22,2020-01-23\nPeru,2020-01-24,2020-01-25\n", 0) == ["Chad", "Peru"]


def test_wavelengths_are_no_row_in_silence(read):
    spectra = np.random.default_rng(0).random((3, 9)).tolist()
    with pytest.warns(LoaderWarning, match="Line 1 .*header of numbers"):
        assert len(read(lines(",", 400 * 1.01 ** np.arange(9), *spectra), 0)) == 4
    assert len(read(lines(",", *map(sorted, spectra)), 0)) == 3


@pytest.mark.parametrize("start", ["name,a,b\nAl,low,high", "name,v,v\nAl,low,NA"])
def test_a_row_of_words_is_kept_under_a_header_that_was_asked_for(read, start):
    content = f"{start}\n" + "Bo,1,2\n" * 3
    with pytest.warns(LoaderWarning, match="Line 2 .*not read as a row.*header=True"):
        assert read(content, 0) == ["Bo"] * 3
    with pytest.warns(LoaderWarning, match="Line 2 .*is read as a row"):
        assert read(content, 0, header=True) == ["Al", *["Bo"] * 3]


def test_the_name_of_an_index_under_two_headers_is_no_row(read):
    pandas, index = require("pandas"), [5, 6]
    columns = pandas.MultiIndex.from_product([["A"], ["x", "y"]])
    frame = pandas.DataFrame([[0.5, 1.5], [2.5, 3.5]], pandas.Index(index, name="id"), columns)
    assert (read(frame.to_csv(), 0), read(frame.to_csv(), 2)) == (index, [1.5, 3.5])


@pytest.mark.parametrize("mark", ";\t")
def test_many_tenths_are_no_lists(read, mark):
    rows = [(f"{60 + n},5", "1.200") for n in range(8)]
    assert read(lines(mark, ("kg", "steps"), *rows), "steps") == [1200] * 8
    with pytest.raises((DataError, LoaderWarning), match="decimal="):
        read(lines(mark, ("kg", "steps"), *rows, ("5,61", "1.200")), "steps")


def test_a_file_with_no_numbers_has_the_header_of_the_others(tmp_path):
    for number, text in enumerate(["word,n\n", "word,n\nab,1\ncd,2\n", "n,word\n,ef\n"]):
        (tmp_path / f"{number}.csv").write_text(text)
    assert TableSource(tmp_path / "*.csv", 0)[:] == ["ab", "cd", "ef"]
