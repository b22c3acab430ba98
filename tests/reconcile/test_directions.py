"""The sign of outgoing money, refunds to customers, and transfers between own accounts."""

import json

import pytest

from owl_ledger.model.errors import InvalidInputError
from tests.support.accounting import invoke_cli, log_dated_payment, run_reconcile

HEADER = "Date,Description,Amount"


@pytest.fixture
def reconciler(tmp_path):
    def reconcile_text(text, *flags):
        path = tmp_path / "statement.csv"
        path.write_text(text)
        return run_reconcile(path, "--currency", "USD", *flags)

    return reconcile_text


def build_csv(header, rows):
    return "\n".join([header, *(f"2026-03-{day},{row}" for day, row in enumerate(rows.split("|"), start=14))])


def list_spent_amounts(report):
    return [row["amount"] for row in report["only_in_statement"] if row["kind"] == "payment"]


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        (HEADER, "Acme,12|PAYMENT - THANK YOU,-500|Refund Beta,-3", ["12"]),
        (HEADER + ",Value Date", "Acme,12,|Beta,8,|PAYMENT RECEIVED,-500,", ["12", "8"]),
        (HEADER + ",Card No.", "Acme,12,7|Beta,8,7|Statement credit,-5,7", ["12", "8"]),
        (HEADER, "POS Acme,-12|Beta,500", ["12"]),
        (HEADER, "PAYMENT - THANK YOU,-500|Refund Beta,-3", []),
        (HEADER, "Acme,-12|Savings,-500", ["12"]),
        (HEADER + ",Card No.", "Acme,-12,7|Payment received,500,7", ["12"]),
        (HEADER, "Acme,-12|Transfer from Beta,500", ["12"]),
        (HEADER, "Acme,-1|Beta,-2|Delta,-3|Sigma,-4|Omega,-5|Gamma,500", ["1", "2", "3", "4", "5"]),
        (HEADER + ",Balance", "Acme,-12,-112|Beta,40,-72|Gamma,8,-64", ["12"]),
        (HEADER + ",Balance", "Acme,12,-112|Beta,-40,-72|Gamma,-8,-64", ["12"]),
        (HEADER + ",Balance", "Acme,-12,-2|Beta,500,498", ["12"]),
        (HEADER + ",Balance,IBAN", "Acme,5,95,|Beta,7,88,|Gamma,-100,188,DE89370400440532013000", ["5", "7"]),
        (HEADER + ",Balance", "Acme,-12,88|Beta,500,588", ["12"]),
        # A card's purchases are negative, and its debt is positive.
        (HEADER + ",Balance,Value Date", "Acme,-5,105,|Beta,-7,112,|Gamma,-1,113,", ["5", "7", "1"]),
        (HEADER + ",Balance,Value Date,Type", "Acme,-5,105,,Purchase|Beta,7,98,,Refund|Gamma,1,97,,Refund", ["5"]),
    ],
)
def test_debit_sign_is_inferred_from_the_file(reconciler, header, rows, expected):
    assert list_spent_amounts(reconciler(build_csv(header, rows))) == expected


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (HEADER, "Acme,12|Beta,-500"),
        (HEADER, "Acme,12|Beta,-8|Gamma,-500"),
        (HEADER, "Acme,12|Beta 1,-1|Beta 2,-2|Beta 3,-3|Beta 4,-4|Beta 5,-5|Beta 6,-6"),
        (HEADER + ",Card No.", "A,-1,7|B,-2,7|C,-3,7|D,-4,7|E,12,7"),
        (HEADER, "POS Acme,12|Beta,-5"),
        (HEADER, "Acme,12|Purchase return,-5"),
        (HEADER, "Acme,12|PAYMENT - THANK YOU,-500|Beta,-3"),
        (HEADER, "Acme,12|ONLINE PAYMENT,-500|Beta,-3"),
        (HEADER, "Acme,12|Refund Beta,-5|Gamma,-3"),
        (HEADER, "Acme,12|Acme,-5|Acme,-7"),
        (HEADER + ",Card No.", "Acme,12,7|Beta,-5,7|Gamma,-3,7"),
        (HEADER + ",Balance", "Acme,12,88|Beta,-5,93|Gamma,-3,96"),
        (HEADER + ",Balance,Value Date", "Acme,12,88,|Beta,-5,93,|Gamma,-3,96,"),
    ],
)
def test_undetermined_debit_sign_requires_spent_flag(reconciler, header, rows):
    with pytest.raises(InvalidInputError, match="--spent"):
        reconciler(build_csv(header, rows))
    assert list_spent_amounts(reconciler(build_csv(header, rows), "--spent", "positive")) == ["12"]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (HEADER, "Acme,12|Tax Refund Services,40|ONLINE PAYMENT,-200"),
        (HEADER + ",Balance", "Acme,12,112|Beta,40,152"),
    ],
)
def test_positive_rows_that_may_be_deposits_require_spent_flag(reconciler, header, rows):
    with pytest.raises(InvalidInputError, match="--spent"):
        reconciler(build_csv(header, rows))
    assert list_spent_amounts(reconciler(build_csv(header, rows), "--spent", "positive")) == ["12", "40"]


def test_recorded_payments_determine_the_sign_of_a_minority_of_rows(reconciler):
    log_dated_payment("12 USD", "2026-03-14")
    log_dated_payment("8 USD", "2026-03-15")
    report = reconciler(build_csv(HEADER, "Acme,12|Acme,8|B,-1|C,-2|D,-3|E,-4"))
    assert (len(report["matched"]), report["only_in_statement"]) == (2, [])


@pytest.mark.parametrize("source_id", ["re_1", ""])
def test_unmatched_stripe_refund_is_recorded_once_as_outgoing(reconciler, source_id):
    text = (
        "created_utc,currency,gross,reporting_category,source_id,payment_intent_id\n"
        "2026-03-02 10:00:00,usd,990.00,charge,ch_1,pi_1\n"
        "2026-03-02 10:00:00,usd,-90.00,partial_capture_reversal,re_0,pi_1\n"
        f"2026-03-03 10:00:00,usd,-50.00,refund,{source_id},pi_1\n"
    )
    reconciler(text, "--apply")
    assert reconciler(text)["agrees"]
    summary = json.loads(invoke_cli("spend", "summary", "--json").stdout)
    assert (summary["totals"], summary["collected"]) == ({"USD": "50"}, {"USD": "990"})


OFX_ACCOUNT = "<BANKACCTFROM><ACCTID>{}</BANKACCTFROM><BANKTRANLIST>{}</BANKTRANLIST>"
OFX_ROW = "<STMTTRN><DTPOSTED>20260314<TRNAMT>{}<NAME>{}</STMTTRN>"
CAMT_ACCOUNT = "<Stmt><Acct><Id><IBAN>{}</IBAN></Id></Acct>{}</Stmt>"
CAMT_ROW = (
    '<Ntry><Amt Ccy="USD">{}</Amt><CdtDbtInd>{}</CdtDbtInd><Sts>BOOK</Sts><BookgDt><Dt>2026-03-14</Dt></BookgDt>'
    "<NtryDtls><TxDtls><RltdPties><CdtrAcct><Id><IBAN>{}</IBAN></Id></CdtrAcct></RltdPties></TxDtls></NtryDtls></Ntry>"
)
MT940_ACCOUNT = ":20:A\n:25:{}\n:60F:C260313USD900,00\n{}:62F:C260314USD900,00\n-\n"
MT940_ROW = ":61:260314{},00NTRFNONREF\n:86:{}\n"
MULTI_ACCOUNT_FILES = {
    "csv": build_csv(
        HEADER + ",Rekening,Tegenrekening", "A,-500,NL01B1111,NL01B2222|A,500,NL01B2222,|B,-12,NL01B1111,NL01B3333"
    ),
    "ofx": "<OFX><CURDEF>USD"
    + OFX_ACCOUNT.format("901111", OFX_ROW.format(-500, "To ...2222") + OFX_ROW.format(-12, "Order 2222"))
    + OFX_ACCOUNT.format("902222", OFX_ROW.format(500, "A"))
    + "</OFX>",
    "camt": "<Document><BkToCstmrStmt>"
    + CAMT_ACCOUNT.format("DE1111", CAMT_ROW.format(500, "DBIT", "DE2222") + CAMT_ROW.format(12, "DBIT", "DE3333"))
    + CAMT_ACCOUNT.format("DE2222", CAMT_ROW.format(500, "CRDT", "DE2222"))
    + "</BkToCstmrStmt></Document>",
    "mt940": MT940_ACCOUNT.format("901111", MT940_ROW.format("D500", "902222") + MT940_ROW.format("D12", "B"))
    + MT940_ACCOUNT.format("902222", MT940_ROW.format("C500", "901111")),
}


@pytest.mark.parametrize("format_name", MULTI_ACCOUNT_FILES)
def test_debit_with_a_matching_credit_on_the_named_account_is_ignored(reconciler, format_name):
    assert list_spent_amounts(reconciler(MULTI_ACCOUNT_FILES[format_name])) == ["12"]


@pytest.mark.parametrize("account", ["XXXXXX1234", "12345678", "DE89 3704 0044 0532 0130 00"])
def test_transfer_without_a_payee_is_a_question(reconciler, account):
    text = build_csv(HEADER, f"Online transfer to {account},-500|Transfer to Acme 12345,-12")
    report = reconciler(text)
    assert list_spent_amounts(report) == ["12"]
    assert f"--meaning '{account}=transfer'" in report["questions"][0]["question"]
    report = reconciler(text, "--meaning", f"{account}=transfer")
    assert (list_spent_amounts(report), report["questions"]) == (["12"], [])
    assert list_spent_amounts(reconciler(text, "--meaning", f"{account}=debit")) == ["500", "12"]
