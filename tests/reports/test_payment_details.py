from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.queries import get_payment_details
from tests.support.builders import record_payment


def test_preceding_calls_belong_to_the_payments_own_request(store):
    with LedgerClient() as client:
        for request, tool in (("Read the news", "read_news"), ("Buy the report", "find_report")):
            client.prompt("s1", request)
            call = Call(tool, {}, "s1")
            client.before(call)
            client.after(call, Result("ok"))
        record = record_payment(client)
        details = get_payment_details(client.context, record["id"])
    assert [call["tool"] for call in details["calls_before"]] == ["find_report"]
    assert details["call"]["tool"] == "send_usdc"
