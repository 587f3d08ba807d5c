"""Files as people save them give the right inputs, or a message that names the cause."""

import random
import tracemalloc
import zipfile
from datetime import date, datetime

import openpyxl
import pytest
from rig import write_team

from retinue import RetinueError, load_team, tables
from retinue.tables import Options
from retinue.tables.table import Ambiguous
from retinue.trials.cases import read_cases
from retinue.trials.cells import is_the_same
from retinue.trials.export import write_rows

ORDERS = "{order_id: string, amount: float, rush: bool, 'note?': string}"
PAYMENTS = "{order: string, amount: float}"
DATED = "{day: {json_schema: {type: string, format: date}}}"


@pytest.fixture
def read(tmp_path):
    def read(content, schema=PAYMENTS, name="rows.csv", expected=None, **options):
        if isinstance(content, openpyxl.Workbook):
            content.save(file := tmp_path / "rows.xlsx")
        else:
            (file := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        team = load_team(
            write_team(tmp_path, f"input_schema: {schema}\nflow: [{{agent: a}}]")
        ).definition.team
        return read_cases(file, team, Options(**options), expected=expected)

    return read


def values(file, field="amount"):
    return [case.problem or case.input[field] for case in file.cases]


def workbook(*rows):
    """As Excel saves one, which is with no formula left to calculate."""
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = False
    for row in rows:
        book.active.append(row)
    return book


CLEAN = [
    {"order_id": "007", "amount": 1234.5, "rush": True, "note": "café, au lait"},
    {"order_id": "A", "amount": 2, "rush": False},
]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ('order_id,amount,rush,note\n007,1234.5,true,"café, au lait"\nA,2,false,\n', None),
        (
            '\ufeffOrder ID,Amount,Rush,Note,\r\n007,"1,234.50",TRUE,"café, au lait",\r\n,,,,\r\nA,2.0,FALSE,,\r\n',
            None,
        ),
        (
            "sep=;\nOrders of May;;;\n\norder_id;amount;rush;note\n007;1.234,5;WAHR;café, au lait\nA;2;no\n".encode(
                "cp1252"
            ),
            "cp1252",
        ),
        ("note\trush\tamount\torder_id\ncafé, au lait\t1\t1234,5\t007\n\t0\t2\tA".encode("utf-16"), None),
    ],
)
def test_a_file_from_excel_gives_the_same_inputs(read, content, encoding):
    assert [it.input for it in read(content, ORDERS, encoding=encoding).cases] == CLEAN


def test_a_bad_row_names_its_line_and_cause_and_spoils_no_other(read):
    rows = [
        "order_id,amount,rush",
        '"two\nlines",1,no',
        "B,1,no,extra",
        'C,"1,234",no',
        '"D,1,no',
        "1.2E+15,1,no",
        "E,,no",
        "F,1,no",
    ]
    cases = read("\n".join(rows), ORDERS).cases
    causes = {
        4: "under no column",
        5: "may be 1.234 or 1234",
        6: "quote",
        7: "dropped its digits",
        8: "is empty",
    }
    assert [(it.line, causes.get(it.line, "") in it.problem, bool(it.problem)) for it in cases] == [
        (line, True, line in causes) for line in (2, 4, 5, 6, 7, 8, 9)
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("order,amount,rush\n1,2,no", "a column `order_id`"),
        (b"order_id\n\xe9", "--encoding"),
        (b"PK\x03\x04", "workbook"),
        ("", "no rows"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(read, content, said):
    with pytest.raises(RetinueError, match=said):
        read(content, ORDERS)


@pytest.mark.parametrize(
    ("cells", "kind", "numbers"),
    [
        (["19,99", "1.234,50", "2.500"], "float", [19.99, 1234.5, 2500]),
        (["2.500", "0.125"], "float", [2.5, 0.125]),
        (["2,500", "1,234.50", "1,23,456.5"], "float", [2500, 1234.5, 123456.5]),
        (["2,500", "1.234.567"], "float", [2.5, 1234567]),
        (["−5", "+.5", "1'234.5", "1e3", "１．２"], "float", [-5, 0.5, 1234.5, 1000, 1.2]),
        (["1,200"], "int", [1200]),
        (["12.500", "2.000"], "int", [12500, 2000]),
        (["1 200 000", "7,0"], "int", [1200000, 7]),
        (["18446744073709551615"], "int", [2**64 - 1]),
    ],
)
def test_numbers_are_read_by_their_whole_column(read, cells, kind, numbers):
    content = "amount;order\n" + "\n".join(f"{cell};x" for cell in cells)
    assert values(read(content, f"{{amount: {kind}}}", as_is=True)) == numbers


@pytest.mark.parametrize(
    ("cells", "options", "said", "is_unclear"),
    [
        (["2.500", "7"], {}, "may be 2.5 or 2500; say which with --decimal point or --decimal comma", True),
        (["2.500", "1,5", "1.5"], {}, "the column has both 1,5 and 1.5", True),
        (["1.5"], {"decimal": ","}, "--decimal says that the decimal mark is a comma", True),
        (["1.23457E+11"], {}, "a spreadsheet has dropped its digits", False),
        (["25000000000000000001"], {}, "too many digits", False),
        (["0.12345678901234567890123"], {}, "too many digits", False),
        (["$5"], {}, "not a plain number", False),
        (["1,23,4"], {}, "not a plain number", False),
    ],
)
def test_a_number_that_is_not_certain_is_refused(read, cells, options, said, is_unclear):
    case = read("order;amount\n" + "\n".join(f"x;{cell}" for cell in cells), **options).cases[0]
    assert (said in case.problem, case.is_unclear) == (True, is_unclear), case.problem


@pytest.mark.parametrize("seed", range(20))
def test_an_amount_in_any_locale_is_read_rightly_or_not_at_all(read, seed):
    dice = random.Random(seed)
    point, group = dice.choice([".,", ",.", ", ", ".'", (".", ""), (",", "")])
    amounts = [
        round(dice.uniform(0, 10 ** dice.randint(0, 7)), dice.choice([0, 2, 3])) for _ in range(seed + 1)
    ]
    shown = [f"{it:,.3f}".rstrip("0").rstrip(".").translate({44: group, 46: point}) for it in amounts]
    cases = read("order\tamount\n" + "\n".join(f"x\t{it}" for it in shown)).cases
    assert all(case.is_unclear or case.input["amount"] == it for case, it in zip(cases, amounts, strict=True))


@pytest.mark.parametrize(
    ("cells", "options", "days"),
    [
        (["01/02/2026", "31/01/2026"], {}, ["2026-02-01", "2026-01-31"]),
        (["1/2/2026", "1/31/2026"], {}, ["2026-01-02", "2026-01-31"]),
        (["01.02.2026", "2026-1-5"], {"dates": "dmy"}, ["2026-02-01", "2026-01-05"]),
        (["01/02/26"], {"dates": "mdy"}, ["2026-01-02"]),
        (["05/05/2026", "2026年1月2日", "20260103"], {}, ["2026-05-05", "2026-01-02", "2026-01-03"]),
        (
            ["2 Jan 2026", "January 3rd, 2026", "2026/1/4 0:00"],
            {},
            ["2026-01-02", "2026-01-03", "2026-01-04"],
        ),
    ],
)
def test_dates_are_read_by_their_whole_column(read, cells, options, days):
    assert values(read("day;x\n" + "\n".join(cells), DATED, **options), "day") == days


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["01/02/2026"], "may be 2026-01-02 or 2026-02-01; say which with --dates dmy or --dates mdy"),
        (["01/02/2026", "31/01/2026", "01/31/2026"], "may be 2026-01-02 or 2026-02-01"),
        (["31/12/26"], "--dates dmy or --dates ymd"),
        (["2026-02-30"], "not a date"),
        (["2026-02-03 10:30"], "has a time of day"),
    ],
)
def test_a_date_that_is_not_certain_is_refused(read, cells, said):
    assert said in read("day;x\n" + "\n".join(cells), DATED).cases[0].problem


@pytest.mark.parametrize(
    "label", ["Summe", "Total", "TOTAL:", "合计", "合  计", "Grand total", "Total of 3 orders"]
)
def test_a_total_is_left_out_and_named(read, label):
    file = read(f"order;amount\nA;19,99\nB;1.234,50\nC;2.500\n{label};3.754,49\n")
    assert values(file) == [19.99, 1234.5, 2500]
    assert file.table.left_out == {5: "it is the total of the rows above it"}


def test_subtotals_are_left_out_too_and_a_firm_named_like_a_total_stays(read):
    rows = "A,1 Total_Oil,2 Subtotal,3 C,4 D,9 Subtotal,13 Total,16".replace(" ", "\n").replace("_", " ")
    assert values(read(f"order,amount\n{rows}")) == [1, 2, 4, 9]


@pytest.mark.parametrize(
    ("last", "said"), [("Total,99", "is not the sum"), ("All,61.25", "may be their total")]
)
def test_a_row_that_may_be_a_total_is_refused_until_the_user_says(read, last, said):
    content = f"order,amount\nA,10.25\nB,20\nC,31\n{last}"
    assert (said in (case := read(content).cases[-1]).problem, case.is_unclear) == (True, True)
    assert values(read(content, as_is=True))[-1] == float(last.partition(",")[2])


@pytest.mark.parametrize(
    "rows", ['A,"big TV,1\nB,radio,2\nC,TV 27",3', 'A,"big TV,1\nC,TV 27",3', 'A,"big TV,1\nB,x,2\nC,y,27"']
)
def test_a_stray_quote_swallows_no_row(read, rows):
    first, last = read(f"order,item,amount\n{rows}\nD,lamp,4").cases
    assert ("a quote joins the lines 2 to" in first.problem, last.input["order"]) == (True, "D")


def test_a_cell_of_several_lines_stays_whole(read):
    letter = "Dear Sir, hello\nI paid 1,000, twice, sadly\nThanks, Bob"
    file = read(f'id,text\n1,"{letter}"\n2,"Hi\nThanks, Al"', "{id: int, text: string}")
    assert values(file, "text") == [letter, "Hi\nThanks, Al"]


def test_an_unquoted_decimal_comma_is_not_taken_for_the_next_column(read):
    cases = read("order,amount,note\nA,5,x\nB,19,99,\nC,6,").cases
    assert ["more cells than the header" in case.problem for case in cases] == [False, True, False]


@pytest.mark.parametrize("count", [1, 3, 100])
@pytest.mark.parametrize("schema", ["{question: string, answer: string}", "null"])
def test_the_index_that_pandas_writes_is_left_out(read, count, schema):
    file = read(",question,answer\n" + "".join(f"{n},why {n},because\n" for n in range(count)), schema)
    assert [it.input for it in file.cases] == [
        {"question": f"why {n}", "answer": "because"} for n in range(count)
    ]
    assert "holds only row numbers" in file.table.unread[0]


@pytest.mark.parametrize(
    "above",
    ["Order", "Exported;2026-01-01", "a;b;c;d\ne;f;g;h", "Orders, May, 2026\n\nBy:;Ann", 'A 27" list'],
)
def test_the_header_is_the_row_that_has_the_declared_columns(read, above):
    file = read(f"{above}\norder;amount\nA;1\norder;amount\nB;5")
    assert (values(file), len(file.table.left_out)) == (
        [1, 5],
        len(list(filter(None, above.split("\n")))) + 1,
    )


@pytest.mark.parametrize("above", ["", "Questions\n\n", "Exported,2026-01-01\n", "By:,Ann\n", "FAQ,,\n"])
def test_with_no_declared_column_the_header_is_the_first_row_that_is_no_title_or_note(read, above):
    assert read(f"{above}Topic,Reply\nBills,Pay them\n", "null").cases[0].input == {
        "Topic": "Bills",
        "Reply": "Pay them",
    }


@pytest.mark.parametrize(
    "content",
    [
        "A,12\nB,13",
        "1001,Acme,19.99\n1002,Bolt,5.25",
        "Where is my order?\nHello",
        "1,I have lost my card today.\n2,Hi",
    ],
)
def test_a_file_with_no_header_is_refused(read, content):
    with pytest.raises(RetinueError, match="looks like data"):
        read(content, "null")


def test_a_fence_around_a_table_is_no_row(read):
    assert [(it.line, it.input) for it in read("```csv\ntext\nHello\n```\n", "string").cases] == [
        (3, "Hello")
    ]


def test_a_json_line_has_to_give_a_date_in_iso_8601(read):
    assert "is not a 'date'" in read('{"day": "01/02/2026"}', DATED, "rows.jsonl").cases[0].problem


def test_one_column_keeps_its_commas(read):
    assert [it.input for it in read("Text\nHello, you\nBye, then", "string").cases] == [
        "Hello, you",
        "Bye, then",
    ]
    assert values(read("amount\n1,5\n2,500", "{amount: float}")) == [1.5, 2.5]


def test_a_long_integer_in_a_json_cell_is_refused(read):
    assert (
        "cannot be kept exactly" in read("ids\n[25000000000000000001]", "{ids: 'list[int]'}").cases[0].problem
    )


def test_an_expected_number_is_read_by_its_column_too(read):
    case = read("text;expected\na;2.500\nb;1,5", "string", expected="expected").cases[0]
    assert [is_the_same(it, case.expected, case.decimal) for it in (2500, 2.5)] == [True, False]
    case = read("text;expected\na;2.500", "string", expected="expected").cases[0]
    with pytest.raises(Ambiguous, match="--decimal"):
        is_the_same(2.5, case.expected, case.decimal)


def test_a_workbooks_cells_keep_their_types(read):
    book = workbook(
        ["Orders of May"],
        [],
        [None, "Order ID", "Amount", "Rush", "Day", "Seen"],
        [None, 7, 2.5, True, date(2026, 2, 1), datetime.fromisoformat("2026-02-01T10:30")],
        [None, 123456789012, 0.1 + 0.2, "no", "2026-01-31", 3],
        [None, "Total", 2.8],
    )
    book.active["B4"].number_format = "000"
    file = read(book, "{order_id: string, amount: float, rush: bool, day: string}")
    assert [list(it.input.values()) for it in file.cases] == [
        ["007", 2.5, True, "2026-02-01", "2026-02-01T10:30:00"],
        ["123456789012", 0.3, False, "2026-01-31", 3],
    ]
    assert list(file.table.left_out) == [1, 6]


def test_a_workbooks_cell_with_no_true_value_is_named(read):
    book = workbook(["order", "amount"], ["A", "#DIV/0!"], [12345678901234567, 1], ["C", "=1+1"])
    book.calculation.fullCalcOnLoad = True
    said = ["B2 holds the error #DIV/0!", "A3 holds a number of over 15 digits", "B4 holds a formula"]
    assert [it in problem for it, problem in zip(said, values(read(book)), strict=True)] == [True] * 3


def test_the_sheet_is_the_one_with_the_columns_or_the_one_named(read):
    book = workbook(["Read me"])
    for name, amount in [("May", 1), ("June", 2)]:
        (sheet := book.create_sheet(name)).append(["order", "amount"])
        sheet.append(["A", amount])
    with pytest.raises(RetinueError, match="the sheets `May`, `June`; say which to read, with --sheet"):
        read(book)
    assert values(read(book, sheet="june")) == [2]
    book["June"].sheet_state = "hidden"
    assert (values(file := read(book)), file.table.unread) == ([1], ["the other sheets: Sheet, June"])


def test_a_file_that_is_no_workbook_or_unpacks_too_far_is_refused(read, tmp_path):
    with pytest.raises(RetinueError, match="cannot be read as a workbook"):
        read("order,amount", name="rows.xlsx")
    with zipfile.ZipFile(file := tmp_path / "big.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
        archive.filelist[0].file_size = 2**30
    with pytest.raises(RetinueError, match="unpacks to over 256 MiB"):
        tables.read(file)


def test_an_exported_workbook_has_no_formula_and_cuts_nothing(tmp_path):
    long = "长" * 40_000
    data = ["=1+1", "#N/A", "a\x1bb", 2.5, True, 2**63, [1, "x"], long]
    write_rows(file := tmp_path / "out.xlsx", [{"data": it} for it in data])
    *short, last = [row.data for row in tables.read(file).rows]
    assert [it["data"] for it in short] == ["=1+1", "#N/A", "a\x1bb", 2.5, True, str(2**63), '[1,"x"]']
    assert last["data"] + last["data (2)"] == long


@pytest.mark.parametrize("row", ["A{n};1.234,50", "Subtotal;{n}", '"A{n};1'])
def test_ten_times_the_rows_take_about_ten_times_the_memory(read, row):
    def peak(count):
        content = "order;amount\n" + "\n".join(row.format(n=n) for n in range(count))
        tracemalloc.start()
        read(content)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    read("order;amount\nA;1")
    assert peak(1000) < 11 * peak(100)


def lines(text):
    return text.replace(" / ", "\n")


@pytest.mark.parametrize(
    ("rows", "amounts"),
    [
        ("A,100 / B,250 / C,150 / Total due,500", [100, 250, 150]),
        ("A,19.99 / Total EUR,19.99", [19.99]),
        ("A,100 / A,200 / A Total,300 / B,49.99 / B Total,49.99", [100, 200, 49.99]),
        ("A,19.99 / B,5.25 / 本页合计,25.24", [19.99, 5.25]),
        ("A,19.99 / B,5.25 / Rechnungssumme,25.24", [19.99, 5.25]),
        ("A,10 / Som,7 / C,10 / D,20", [10, 7, 10, 20]),
        ("A,10 / B,20 / C,30", [10, 20, 30]),
        ("A,1 / Order,Amount / B,5", [1, 5]),
    ],
)
def test_totals_are_told_from_data(read, rows, amounts):
    assert values(read(lines(f"order,amount / {rows}"))) == amounts


@pytest.mark.parametrize(
    "content",
    [
        "order,amount / A,19.99 / B,5.25 / Total amount,40.34",
        "order,amount / A,19.99 / B,5.25 * / Total (EUR),25.24",
        "order,amount / A,19.99 / B,5.25 / Net,25.24 / VAT,4.80 / Gross,30.04",
        "order,amount / A,1000 / B,2500 / C,1500 / Everything,5000",
        "order,amount / A,10 / B,20 / To pay,30",
        "order,amount / A,10 / Total,",
        "order,amount / Shell,45.50 / Total,980.00 / BP,12",
        "order,amount,note,ref / A,1,250.00,, / B,20,hi, / C,30,,",
        "order,amount,note / A,19,99, / B,20,50,",
        'order;amount;note / A;1;"big / B;2; hello / C;3; tv 27" / D;4;x',
        'order,amount,note,ref / A,1,"big / B,2,x,r / C,3,tv 27",r / D,4,x,r',
        "order,amount / A,10 / B,20 /  / order,refund / A,5",
        'order,amount / A,"2,500" / B,"12,00" / C,"1,000"',
    ],
)
def test_a_file_that_may_be_misread_is_unclear(read, content):
    assert any(case.is_unclear for case in read(lines(content)).cases)


def test_only_the_declared_amounts_make_a_total(read):
    content = lines("order,note,amount / 11,x,5.5 / 12,x,7.25 / 23,total loss claim,900 / 24,x,1")
    assert values(read(content)) == [5.5, 7.25, 900, 1]


def test_a_cell_that_may_have_swallowed_rows_is_refused_until_the_user_says(read):
    content = lines('text / "hello / my tv is 27" / third')
    assert read(content, "string").cases[0].is_unclear
    assert [it.input for it in read(content, "string", as_is=True).cases] == ["hello\nmy tv is 27", "third"]
    letter = "Please refund\n1,200 EUR and\n2,300 EUR"
    assert values(read(f'id,text\n1,"{letter}"', "{text: string}"), "text") == [letter]


@pytest.mark.parametrize(
    ("content", "schema", "first"),
    [
        ("id,kind / A,invoice / B,note", "{'note?': string}", {"id": "A", "kind": "invoice"}),
        ("Question:,Answer: / How,By card", "null", {"Question:": "How", "Answer:": "By card"}),
        ("region,2024 / North,good", "null", {"region": "North", "2024": "good"}),
        ("Account,DE1,EUR / a,b,c,d / 1,2,3,4", "null", {"a": "1", "b": "2", "c": "3", "d": "4"}),
        (",name / 1001,a / 1007,b", "null", {"index": "1001", "name": "a"}),
        (
            "id,phone / 007,4.91512E+12",
            "{id: {json_schema: {type: [integer, string]}}}",
            {"id": "007", "phone": "4.91512E+12"},
        ),
        (
            "at / 2026-01-02T10:00:00.123456789Z",
            "{at: {json_schema: {format: date-time}}}",
            {"at": "2026-01-02T10:00:00.123456789Z"},
        ),
    ],
)
def test_an_ordinary_file_keeps_its_first_row(read, content, schema, first):
    assert read(lines(content), schema).cases[0].input == first


def test_a_workbooks_merged_cells_and_formats_are_kept_and_a_bad_cell_spoils_only_its_row(read):
    book = workbook(["order", "amount", "currency"], [42, 1, "JPY"], [1234567, 2], ["=A3", "=B3"])
    book.active.merge_cells("C2:C3")
    book.active["A2"].number_format, book.active["A3"].number_format = '"INV-"0000', r"00000\-0000"
    first, second, formulas = read(book).cases
    assert [(it.input["order"], it.input["currency"]) for it in (first, second)] == [
        ("INV-0042", "JPY"),
        ("00123-4567", "JPY"),
    ]
    assert ("has not been calculated" in formulas.problem, formulas.is_unclear) == (True, False)
