import json
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

from opserve.cli import main
from opserve_core.errors import RequestError
from opserve_core.protocol.csv_reader import CSV_MEMORY_PER_BYTE, read_table
from tests.support.http import assert_ok, get_error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1234.5,-2\n0.25,\n",
        "1234.5   -2\n 0.25  nan",
        "Prices\r\n\r\nDay,Café,B,\r\n2 Jan,1234.5,-2,\r\n  \r\n3 Jan,0.25,#N/A,\r\n,,,\r\n",
        "sep=;\ndate;a;b\n45293;1.234,5;-2\n45294;0,25;\n",
        'a\tb\n"$1,234.50"\t(2)\n25%\tNA\n',
        ",0,1\n0,1234.5,-2\n1,0.25,\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, encoding):
    actual = read_table(text.encode(encoding)).array
    np.testing.assert_array_equal(actual, [[1234.5, -2], [0.25, np.nan]], strict=True)


@pytest.mark.parametrize(
    "text, options, expected",
    [
        ("price\r\n1,5\r\n2,25\r\n", {"decimal": ","}, [1.5, 2.25]),
        ("a\n\n1\n\n3\n4\n\n", {}, [np.nan, 1, np.nan, 3, 4]),
        ("a\r\r\n1\r\r\n3\r\r\n", {}, [1, 3]),
        (",0\n0,5\n1,6\n", {}, [5, 6]),
        ("2024\n5\n6\n", {"has_header": True}, [5, 6]),
    ],
)
def test_a_single_column_keeps_its_rows(text, options, expected):
    np.testing.assert_array_equal(read_table(text.encode(), **options).array, expected)


def test_one_column_of_integers_is_an_exact_vector():
    assert read_table(b"n\n9007199254740993\n-1\n").array.tolist() == [2**53 + 1, -1]


@pytest.mark.parametrize(
    "text, fragment",
    [
        ("a;b\n1.234;5\n", "line 2: '1.234' may have a decimal mark"),
        ("1,2\n3,4\n5\n", "line 3: other rows have 2 cells"),
        ("#DIV/0!,2\n3,4\n", "line 1: '#DIV/0!' is not a number"),
        ("a,1\nb,2\nTotal,3\n", "line 3: 'Total'"),
        ("price\n1,5\n2,25\n", "line 2: under one name, '1,5' may be one number"),
        ("a,b\n1kg,2\n3kg,4\n", "line 2: '1kg' has a unit"),
        ('a,b\n1,"2\n3,4\n', "not a CSV file"),
        ("a\n1\n10²\n", "line 3"),
        ("a,b\nUSD 1.5,2\n,4\n", "line 2: 'USD 1.5' has a unit"),
        ("a,b\n1,2\n-,4\n", "line 3: .* leave the cell empty"),
        ("a,b\n", "no row of numbers"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_its_line_number(text, fragment):
    with pytest.raises(RequestError, match=fragment):
        read_table(text.encode())


@pytest.mark.parametrize(
    "header_text, names",
    [
        ("Date,A,B\n", ["A", "B"]),
        ("Date,7203,6758\n", ["7203", "6758"]),
        ("Price,Close,Close\nTicker,A,B\nDate,,\n", ["A", "B"]),
    ],
)
def test_a_price_table_keeps_its_names_and_a_first_row_of_missing_values(header_text, names):
    table = read_table(f"{header_text}2024-01-01,,\n2024-01-02,₹1.5,2\n".encode())
    np.testing.assert_array_equal(table.array, [[np.nan, np.nan], [1.5, 2]])
    assert (table.columns, table.labels) == (names, {"Date": ["2024-01-01", "2024-01-02"]})


@pytest.mark.parametrize("price", ["£1.5", "1.5 €"])
def test_prices_with_a_sign_from_another_code_page_are_not_parsed_as_labels(price):
    with pytest.raises(RequestError, match="CSV UTF-8"):
        read_table(f"Date,A,B\n2 Jan,{price},2\n".encode("cp1252"))


NAN = np.nan
MATRIX = [[1.5, 2], [2.5, 3]]


@pytest.mark.parametrize(
    "text, expected",
    [
        ('"a","b"\n"1.5","2"\n"2.5","3"\n', MATRIX),
        ('"1.5"\t"2"\n"2.5"\t"3"\n', MATRIX),
        ('"a";"b"\r\n"1,5";"2"\r\n"2,5";"3"\r\n', MATRIX),
        ('"","a","b"\n"1",1.5,2\n"2",2.5,3\n', MATRIX),
        ('"a" "b"\n"x" 1.5 2\n"y" 2.5 3\n', MATRIX),
        ("a,b\n-,kg\n1.5,2\n2.5,3\n", MATRIX),
        ("a,b\n1.5,2,\n2.5,3,\n", MATRIX),
        ('# a,"b\n1.5e+00 2.0e+00 \n# note\n2.5e+00 3.0e+00 \n', MATRIX),
        ("Title,,\n,,\nname,a,b\nNA,1.5,2\n,,\nUS,2.5,3\n,,\n", MATRIX),
        ('name,a,b\n"x\n# y",1.5,2\nz,2.5,3\n', MATRIX),
        ("a,b\n1,.\n?,2\n", [[1, NAN], [NAN, 2]]),
        ("a;b\n1;.\n", [[1, NAN]]),
        ("DATE,RATE\n2024-01-01,.\n2024-01-02,3.5\n", [NAN, 3.5]),
        ("name,a,b\nx,,\ny,1,2\n", [[NAN, NAN], [1, 2]]),
        ("a,b\n,\n1,2\n,\n3,4\n", [[NAN, NAN], [1, 2], [NAN, NAN], [3, 4]]),
        (",\n1,2\n", [[NAN, NAN], [1, 2]]),
        ('"",""\n"1","2"\n"",""\n', [[NAN, NAN], [1, 2], [NAN, NAN]]),
        ('""\n1\n""\n', [NAN, 1, NAN]),
        ('"1",""\n"2",""\n', [[1, NAN], [2, NAN]]),
        ("1,,2\n3,,4\n", [[1, NAN, 2], [3, NAN, 4]]),
        ("1\n\n2\n\n3\n", [1, NAN, 2, NAN, 3]),
        ("a,b\nNA,NA\n", [[NAN, NAN]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("1,2,3\n4.5,5,6\n", [[1, 2, 3], [4.5, 5, 6]]),
        ("0\n0.5\n1\n", [0, 0.5, 1]),
        ("0.0\n0.5\n", [0, 0.5]),
        ("Title\n1\t2\n3\t4\n", [[1, 2], [3, 4]]),
        ("a,b,note\n,,late\n1,2,\n", [[NAN, NAN], [1, 2]]),
        ("2020,1.5\n2021,2.5\n", [[2020, 1.5], [2021, 2.5]]),
        ("a,b\n2020,2021\n1.5,2\n", [[2020, 2021], [1.5, 2]]),
        ("true,false\nfalse,true\n", [[1, 0], [0, 1]]),
    ],
)
def test_an_unambiguous_table_keeps_every_value_without_an_option(text, expected):
    actual = read_table(text.encode()).array
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "text, line, first_row",
    [
        ("Region,2020,2021\nA,1.5,2\nB,2.5,3\n", 1, [2020, 2021]),
        ("Sales\n\n,2021,2020\nA,1.5,2\nB,2.5,3\n", 3, [2021, 2020]),
        ("2020,2021\n1.5,2\n2.5,3\n", 1, [2020, 2021]),
        ("0,1\n1.5,2\n2.5,3\n", 1, [0, 1]),
        ("Day,7203,6758\n2 Jan,1.5,2\n3 Jan,2.5,3\n", 1, [7203, 6758]),
        ("Dose,10,20\nA,1.5,2.0\nB,2.5,3.0\n", 1, [10, 20]),
    ],
)
def test_an_ambiguous_first_row_requires_the_header_option(text, line, first_row):
    with pytest.raises(RequestError, match=f"line {line}: .*--header.*--no-header"):
        read_table(text.encode())
    table = read_table(text.encode(), has_header=True)
    assert (table.array.tolist(), table.columns) == (MATRIX, [*map(str, first_row)])
    assert read_table(text.encode(), has_header=False).array.tolist() == [first_row, *MATRIX]


@pytest.mark.parametrize(
    "text, line, expected",
    [
        ('"a" "b"\n"1" 1.5 2\n"2" 2.5 3\n', 1, MATRIX),
        ('"a"\n"1" 1.5\n"2" 2.5\n', 1, [1.5, 2.5]),
        ("a\n1 1.5\n2 2.5\n", 1, [1.5, 2.5]),
        ("0\n1.5\n2.5\n", 1, [1.5, 2.5]),
        ("key,0\nx,1.5\ny,2.5\n", 1, [1.5, 2.5]),
        ("a,2020\n1.5,2\n2.5,3\n", 1, MATRIX),
        (",a,a\n,2020,2021\n0,1.5,2\n1,2.5,3\n", 2, MATRIX),
        (",a,a\n,x,y\nname,,\nA,1.5,2\nB,2.5,3\n", 3, MATRIX),
        ("name,a,b\nunit,kg,kg\nA,1.5,2\nB,2.5,3\n", 2, MATRIX),
    ],
)
def test_the_header_option_resolves_row_names_and_a_second_header_row(text, line, expected):
    with pytest.raises(RequestError, match=f"line {line}: .*--header"):
        read_table(text.encode())
    assert read_table(text.encode(), has_header=True).array.tolist() == expected


@pytest.mark.parametrize(
    "text, options, line",
    [
        ("a,b\n1,2\n", {"has_header": False}, 1),
        ("a,b\n-,-\n1,2\n", {}, 2),
        ("Date,a\n2024-01-01,closed\n2024-01-02,1\n", {}, 2),
        ("a,b,c\n1,2\n3,4\n", {}, 1),
        ("price\n1,234.5\n2,345.5\n", {}, 2),
        ("5 %\n6 %\n", {}, 1),
    ],
)
def test_a_row_or_cell_that_may_be_data_is_not_omitted(text, options, line):
    with pytest.raises(RequestError, match=f"line {line}: "):
        read_table(text.encode(), **options)


@pytest.mark.parametrize(
    "header_text, names",
    [
        ("Price,Close,High\nTicker,A,A\nDate,,\n", ["Close A", "High A"]),
        ("Date,a,a\n", ["a (column 2)", "a (column 3)"]),
    ],
)
def test_column_names_are_distinct(header_text, names):
    table = read_table(f"{header_text}2024-01-02,1.5,2\n".encode())
    assert (table.columns, table.labels) == (names, {"Date": ["2024-01-02"]})


def test_a_decimal_comma_can_be_quoted_between_commas():
    assert read_table(b'a,b\n"1,5",2\n"2,5",3\n', decimal=",").array.tolist() == MATRIX


YEARS_TABLE = "2020,2021\n1.5,2\n"


@pytest.mark.parametrize(
    "flag, field, parameter, shape",
    [("--header", "true", "present", [1, 2]), ("--no-header", "false", "absent", [2, 2])],
)
def test_every_interface_has_the_header_option(client, http, flag, field, parameter, shape):
    arguments = ["run", "--url", client.url, "abs", "-", "--json", flag]
    result = CliRunner(env={"OPSERVE_API_KEY": client.api_key}).invoke(main, arguments, YEARS_TABLE)
    assert json.loads(result.stdout)["outputs"][0]["shape"] == shape
    response = http.post("/v1/ops/abs", files={"x": ("t.csv", YEARS_TABLE)}, data={"header": field})
    assert assert_ok(response)["outputs"][0]["shape"] == shape
    headers = {"content-type": f"text/csv; charset=utf-8; header={parameter}"}
    response = http.post("/v1/tensors", content=YEARS_TABLE, headers=headers)
    assert assert_ok(response)["shape"] == shape


def test_no_interface_assumes_a_header(client, http):
    arguments = ["run", "--url", client.url, "abs", "-"]
    assert "--no-header" in CliRunner().invoke(main, arguments, YEARS_TABLE).stderr
    form_response = http.post("/v1/ops/abs", files={"x": ("t.csv", YEARS_TABLE)})
    response = http.post("/v1/tensors", content=YEARS_TABLE, headers={"content-type": "text/csv"})
    assert get_error(form_response)[1] == get_error(response)[1] == "invalid_file"


def test_a_bare_table_has_the_decimal_option(http):
    headers = {"content-type": 'text/csv; decimal=","'}
    assert assert_ok(http.post("/v1/tensors", content="1,5\n2,5\n", headers=headers))["shape"] == [
        2
    ]


@pytest.mark.parametrize(
    "prefix, repeated, suffix",
    [
        (b"", b"1\n", b""),
        (b"", b"1\n\n", b""),
        (b"1\n", b"\n", b"1\n"),
        (b"1,1\n", b",\n", b"1,1\n"),
        (b"", b"\xff\n", b"1\n"),
        (b"", b"1,", b"1\n"),
        (b"", b"a,", b"1\n"),
        (b"", b"\xff,", b"1\n"),
        (b"1", b",", b"1\n"),
    ],
)
def test_parsing_stays_within_its_memory_reservation(prefix, repeated, suffix):
    content = prefix + repeated * 2000 + suffix
    read_table(b"a,b\n1,\n")  # Fills the caches of regular expressions.
    tracemalloc.start()
    try:
        read_table(content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes <= CSV_MEMORY_PER_BYTE * len(content)
