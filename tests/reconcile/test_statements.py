"""Each reader, on a small file of made-up rows in the source's own columns."""

from datetime import UTC, date
from pathlib import Path

import pytest
import xlsxwriter

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import format_decimal
from owl_ledger.reconcile.model import ParseOptions
from owl_ledger.reconcile.statements.reader import read_statement

DATA = Path(__file__).parent / "data"
TWO_DEBITS_ONE_CREDIT = ["9 USD", "1 USD", "5 USD in"]
HEADER = "date,description,amount,currency\n"


def summarize_row(row):
    amount = "?" if row.amount is None else format_decimal(row.amount)
    flags = [row.direction, row.outcome, row.exclusion_reason and "excluded", row.question and "question"]
    flags += ["fee"] * (row.category == "fee")
    return " ".join(
        [f"{row.day:%m-%d} {amount} {row.currency}", *(flag for flag in flags if flag not in "out settled")]
    )


def read_row_summaries(path, is_recorded=lambda _: False, **options):
    return list(map(summarize_row, read_statement(path, ParseOptions(zone=UTC, **options), is_recorded).rows))


@pytest.fixture
def text_reader(tmp_path):
    def read_text(text, **options):
        path = tmp_path / "statement.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_row_summaries(path, **options)

    return read_text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bank", ["03-02 12 EUR", "03-14 1234.5 EUR", "03-20 3.25 EUR refund", "03-25 2000 EUR in"]),
        ("stripe-payments", ["03-02 49.99 USD", "03-13 20 USD failed", "03-13 20 USD", "03-14 1500 JPY pending"]),
        ("stripe-balance", ["03-02 49.99 EUR", "03-13 5 USD", "03-14 0.5 USD fee"]),
        ("paypal", ["03-02 1200 USD", "03-14 200 USD refund", "03-15 30 USD excluded", "03-16 8 USD pending"]),
        ("etherscan-tokens", ["03-02 1250.5 USDC", "03-04 1250.5 USDC excluded"]),
        ("etherscan-coins", ["03-02 0.125 ETH", "03-04 ? None failed"]),
        ("blockscout", ["03-02 0.05 USDC"]),
        ("solscan", ["03-02 0.002 USDC", "03-03 0.25 SOL"]),
    ],
)
def test_export_format_is_detected_from_header(name, expected):
    assert read_row_summaries(DATA / f"{name}.csv") == expected


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "2026-03-02,Books,12.00,EUR\n2026-03-14,Cafe,1234.50,EUR",
        "\ufeffMarch, account 7\r\n\r\n DATE ;Description; AMOUNT;Currency\r\n"
        "02.03.2026;Books;-12,00;eur\r\n;;;\r\n14.03.2026;Cafe;-1.234,50;EUR\r\n",
        "date\tdescription\tamount\tcurrency\n3/2/26\tBooks\t(12.00)\tEUR\n3/14/26\tCafe\t(1,234.50)\tEUR\n",
        'Date,Payee,Debit,Credit\n"Mar 2, 2026",Books,€12,\n14-Mar-26,Cafe,"€1,234.50",0.00\nTotal,,"1,246.50",\n',
        "sep=;\nBuchungstag;Verwendungszweck;Betrag (EUR)\n20260302;Books;12,00-\n20260314;Cafe;1\u202f234,50-\n",
        "Details,Posting Date,Description,Amount,Type,Balance\nDEBIT,03/02/2026,Books,-12.00 EUR,ACH_DEBIT,9,\n"
        "DEBIT,03/14/2026,Cafe,−1'234.50 EUR,ACH_DEBIT,9,\nBalances are not final\n",
        HEADER + "2026-03-01,Opening balance,,EUR\n2026-03-01T23:30:00-05:00,Books,12 DR,EUR\n"
        "2026-03-14 1:05 PM,Total Energies,1.2345e3 DR,EUR\n",
    ],
)
def test_format_variants_parse_to_the_same_rows(text_reader, text):
    assert text_reader(text) == ["03-02 12 EUR", "03-14 1234.5 EUR"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEADER + "2026-03-02,Books,12,USD\n2026-03-03,AUTOPAY - THANK YOU,-500,USD", ["12 USD", "500 USD in"]),
        (HEADER + "2026-03-02,Salary,900,USD", ["900 USD in"]),
        (HEADER + "2026-03-02,Credits top-up,20,USD", ["20 USD"]),
        (HEADER + "2026-03-02,Books,12,USD\n2026-03-03,Refund Books,5,USD", ["12 USD", "5 USD refund"]),
        *(
            (HEADER + f"2026-03-02,{text},-9,USD\n2026-03-02,A,-1,USD\n2026-03-03,B,5,USD", TWO_DEBITS_ONE_CREDIT)
            for text in ("Credits top-up", "Phone autopay", "Hotel deposit", "Tax return", "Refund to a client")
        ),
        (HEADER + "2026-03-02,Books,12,USD\n2026-03-02,Deposit on a desk,9,USD", ["12 USD", "9 USD"]),
        ("date,name,amount,type,ccy\n2026-03-02,A,1,Debit,USD\n2026-03-02,B,2,Credit,USD", ["1 USD", "2 USD in"]),
        ("date,name,debit,ccy\n2026-03-02,A,1,USD\n2026-03-02,A refund,-1,USD", ["1 USD", "1 USD refund"]),
        (
            "date,name,amount,ccy,state\n2026-03-02,A,-1,USD,PENDING\n2026-03-02,B,-2,USD,Declined",
            ["1 USD pending", "2 USD failed"],
        ),
        (HEADER + '2026-03-02,Ramen,"-1,500",JPY', ["1500 JPY"]),
        (HEADER + "2026-03-02,A,-1.234,KWD\n2026-03-02,B,-0.5,USD", ["1.234 KWD", "0.5 USD"]),
    ],
)
def test_rows_have_expected_direction_outcome_and_currency(text_reader, text, expected):
    assert [row[6:] for row in text_reader(text)] == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        (HEADER + "03/04/2026,A,1,USD", "Line 2.*--date-order", {"date_order": "dmy"}, "04-03 1 USD"),
        (HEADER + "2026-03-04,A,1.234,EUR", "Line 2.*--decimal-mark", {"decimal_mark": ","}, "03-04 1234 EUR"),
        ("date,description,amount\n2026-03-04,A,$5", "Line 2.*--currency", {"currency": "CAD"}, "03-04 5 CAD"),
        (
            "date,name,cost,ccy\n2026-03-04,A,5,USD",
            "--column amount=",
            {"columns": (("amount", "COST"),)},
            "03-04 5 USD",
        ),
        (
            (HEADER + "2026-03-04,Café,5,EUR").encode("cp1252"),
            "Line 2.*--encoding",
            {"encoding": "cp1252"},
            "03-04 5 EUR",
        ),
    ],
)
def test_ambiguous_file_error_names_the_resolving_flag(text_reader, text, message, options, expected):
    with pytest.raises(InvalidInputError, match=message):
        text_reader(text)
    assert text_reader(text, **options) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        "2026-02-30,A,1.00,USD",
        ",A,1.00,USD",
        "2026-03-04,A,,USD",
        "2026-03-04,A,NaN,USD",
        "2026-03-04,A,about 5,USD",
        "2026-03-04,A,1,234.50,USD",
        '2026-03-04,A,"1,5",USD',
        "2026-03-04,A,--5,USD",
        "2026-03-04,A,5 EUR,USD",
        "2026-03-04,A,5,12",
        '2026-03-04,"A,5,USD',
        "2026-03-04",
    ],
)
def test_invalid_row_error_has_line_number(text_reader, row):
    with pytest.raises(InvalidInputError, match=r"Line 6\b"):
        text_reader(f'Title\n\n{HEADER}2026-03-01,"Two\nlines",2.50,USD\n{row}\n2026-03-05,B,1.00,USD\n')


def test_a_token_export_with_one_counterparty_needs_the_wallet_or_a_known_hash(text_reader):
    text = "".join((DATA / "etherscan-tokens.csv").read_text().splitlines(keepends=True)[:2])
    with pytest.raises(InvalidInputError, match="--wallet"):
        text_reader(text)
    assert (
        text_reader(text, wallet="0x" + "1" * 40)
        == text_reader(text, is_recorded=lambda _: True)
        == ["03-02 1250.5 USDC"]
    )
    assert text_reader(text, wallet="0x" + "2" * 40) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("03/14/2026,-12.00,*,,ACME\n03/22/2026,5.00,*,,B", ["12 USD", "5 USD in"]),
        ("14-03-2026;Acme;-12,00;88,00\n15-03-2026;B;5,00;93,00", ["12 USD", "5 USD in"]),
        (
            "14 Mar 2026,A,12.00,,88.00\n15 Mar 2026,B,,5.00,93.00\n16 Mar 2026,C,1.00,,92.00",
            ["12 USD", "5 USD in", "1 USD"],
        ),
        ("20260314,A,Af,12.00\n20260315,B,Bij,5.00", ["12 USD", "5 USD in"]),
        (
            "Fecha;Concepto;Cargo;Abono\n14 de marzo de 2026;A;12,00;\n15 mar 2026;Devolución;;5,00",
            ["12 USD", "5 USD refund"],
        ),
        ("Data operacji;Opis;Kwota\n2026-03-14;A;-1 200,50 zł", ["1200.5 PLN"]),
        ("Date,Name,Amount,Currency,Billing Amount,Billing Currency\n2026-03-14,A,-10,EUR,-11,CAD", ["11 CAD"]),
        ("Buchung;Text;Saldo;Währung;Betrag;Währung\n14.03.2026;A;9,00;CHF;-1,00;EUR", ["1 EUR"]),
        ("Date,Name,Amount,Flag\n2026-03-14,A,12,D\n2026-03-15,B,5,C", ["12 USD", "5 USD in"]),
        (
            "Date,Name,Amount,D/C\n2026-03-14,A,1,D\n2026-03-14,A,2,D\n2026-03-15,B,-5,D",
            ["1 USD", "2 USD", "5 USD question"],
        ),
        ("Date,Name,Amount,Status\n2026-03-14,A,-1,Posted\n2026-03-15,B,-5,Odd", ["1 USD", "5 USD pending question"]),
        ("Date,Name,Amount,Status\n2026-03-14,A,-1,Blocked", ["1 USD failed"]),
        ("Date,Name,Category,Amount\n2026-03-14,A,Income,9\n2026-03-14,B,Food,1", ["9 USD question", "1 USD"]),
        ('Date,Name,Amount\n2026-03-14,"UAB "Acme"",-1', ["1 USD"]),
        ("Date,TimeZone,Payee,Type,Amount,Currency,Pending\n2026-03-14,UTC,A,Debit,1,EUR,True", ["1 EUR pending"]),
        ("Date,Name,Amount,State\n2026-03-14,A,-1,CA", ["1 USD"]),
        (
            "Date,Name,Amount\n2026-03-14,Transfer to savings,-9\n2026-03-14,Transfer to Bob,-1",
            ["9 USD excluded", "1 USD"],
        ),
        ("Date,Name,Amount,Type\n2026-03-14,A,-9,EXCHANGE\n2026-03-14,B,-1,FEE", ["9 USD excluded", "1 USD fee"]),
        ("Date,Name,Amount\n2026-03-01,Opening balance,-90\n2026-03-14,A,-1", ["1 USD"]),
        ("Date,Name,Debit\n2026-03-14,A,1\nName,Date,Credit,Debit\nB,2026-03-15,,2", ["1 USD", "2 USD"]),
    ],
)
def test_layout_is_inferred_from_labels_and_values(text_reader, text, expected):
    assert [row[6:] for row in text_reader(text, currency="USD")] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2026-03-14,Acme,12.00\n2026-03-15,Beta,5.00", "no sign, and the file has no header"),
        ("2026-03-14,A,12.00,\n2026-03-15,B,,5.00", "no recognized header"),
        ("Date,Name,Amount,Suunta\n2026-03-14,A,1,Meno\n2026-03-14,B,2,Tulo\n2026-03-14,C,3,Meno", "Suunta"),
        ("Date,Name,Amount,Direction\n2026-03-14,A,1,Meno", "--meaning 'Meno=debit'"),
        ("Date,Name,Amount,Type\n2026-03-14,A,1,Incoming wire", "--meaning 'Incoming wire=debit'"),
        ("Date,Name,Amount,Status\n2026-03-14,A,-1,Odd", "--meaning 'Odd=settled'"),
        ("Date,Name,Amount,Balance\n2026-03-14,A,1,9\n2026-03-15,B,2,11\n2026-03-16,C,3,8", "rises and falls"),
        ("%PDF-1.7", "a PDF"),
        ("PK\x03\x04", "not a readable workbook"),
        ("OFXHEADER:100\n<OFX><STMTTRN><TRNAMT>-1", "truncated"),
        (":20:A\n:25:1\n:60F:C260313EUR9,00\n:61:260314D1,00NTRFNONREF", "truncated"),
        ("<Document><BkToCstmrStmt><Stmt>", "not valid XML"),
        ("<!DOCTYPE a><Document><BkToCstmrStmt/></Document>", "DOCTYPE"),
    ],
)
def test_unreadable_statement_is_refused_with_its_cause(text_reader, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        text_reader(text, currency="USD")


def make_ofx(*transactions):
    body = "".join(f"<STMTTRN><DTPOSTED>20260314230000[-8:PST]{fields}</STMTTRN>" for fields in transactions)
    return f"OFXHEADER:100\nCHARSET:1252\n\n<OFX><CURDEF>USD<BANKTRANLIST>{body}</BANKTRANLIST></OFX>".encode("cp1252")


def make_camt_entry(amount, side, details="", status="<Sts>BOOK</Sts>"):
    date = "<BookgDt><Dt>2026-03-14</Dt></BookgDt>"
    return f'<Ntry><Amt Ccy="EUR">{amount}</Amt><CdtDbtInd>{side}</CdtDbtInd>{status}{date}{details}</Ntry>'


def make_camt_batch(*amounts):
    details = (f'<TxDtls><Amt Ccy="{currency}">{value}</Amt></TxDtls>' for value, currency in map(str.split, amounts))
    return f"<NtryDtls>{''.join(details)}</NtryDtls>"


CAMT_ENTRIES = (
    make_camt_entry("3", "DBIT", make_camt_batch("1 EUR", "2 EUR"))
    + make_camt_entry("9", "DBIT", make_camt_batch("10 USD"))
    + make_camt_entry("4", "CRDT", "<RvslInd>true</RvslInd>")
    + make_camt_entry("5", "DBIT", status="<Sts><Cd>PDNG</Cd></Sts>")
)
MT940_LINES = (
    ":61:260314D1,5NTRFNONREF\n:86:A\n:61:260314RD2,NTRFNONREF\n:61:260314RC3,NTRFNONREF\n:61:260314D4,NCHGNONREF"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            make_ofx(
                "<TRNTYPE>DEBIT<TRNAMT>-1,50<NAME>Café",
                "<TRNTYPE>POS<TRNAMT>-2<CURRENCY><CURSYM>EUR</CURRENCY>",
                "<TRNTYPE>POS<TRNAMT>-3<ORIGCURRENCY><CURSYM>EUR</ORIGCURRENCY>",
                "<TRNTYPE>SRVCHG<TRNAMT>-4",
                "<TRNTYPE>CREDIT<TRNAMT>+5<MEMO>Refund",
            ),
            ["1.5 USD", "2 EUR", "3 USD", "4 USD fee", "5 USD refund"],
        ),
        (make_ofx("<TRNTYPE>DEBIT<TRNAMT>1.00", "<TRNTYPE>CREDIT<TRNAMT>2.00"), ["1 USD", "2 USD in"]),
        (
            f'<Document xmlns="urn:camt"><BkToCstmrStmt><Stmt>{CAMT_ENTRIES}</Stmt></BkToCstmrStmt></Document>',
            ["1 EUR", "2 EUR", "9 EUR", "4 EUR refund", "5 EUR pending"],
        ),
        (
            f":20:A\n:25:1\n:28C:1\n:60F:C260313EUR9,00\n{MT940_LINES}\n:62F:C260314EUR2,50\n-",
            ["1.5 EUR", "2 EUR refund", "3 EUR excluded", "4 EUR fee"],
        ),
    ],
    ids=["ofx", "unsigned ofx", "camt", "mt940"],
)
def test_structured_formats_keep_direction_currency_and_date(text_reader, text, expected):
    assert text_reader(text) == [f"03-14 {row}" for row in expected]


def test_workbook_cells_are_read_by_type_and_several_statements_need_a_sheet(tmp_path):
    path = tmp_path / "statement.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as workbook:
        for name, amount in (("Bahrain", -1.234), ("Sum", -(0.1 + 0.2))):
            sheet = workbook.add_worksheet(name)
            sheet.write_row(2, 1, ["Date", "Description", "Amount", "Currency"])
            sheet.write_row(3, 1, [date(2026, 3, 4), "A", amount, "BHD"])
    with pytest.raises(InvalidInputError, match="--sheet: Bahrain, Sum"):
        read_row_summaries(path)
    assert [read_row_summaries(path, sheet=name) for name in ("Bahrain", "Sum")] == [
        ["03-04 1.234 BHD"],
        ["03-04 0.3 BHD"],
    ]
