import os
from threading import Timer

import apsw

from owl_ledger import Call, Ledger, Result
from tests.support.builders import list_activity, make_transfer_call


def test_payment_waits_for_lock_while_flushing_ordinary_results(home):
    with Ledger() as ledger:
        ledger.prompt("s1", "Hello")
        connection = apsw.Connection(str(home / "ledger.db"))
        connection.execute("BEGIN IMMEDIATE")
        ledger.after(Call("Read", {"file_path": "a.txt"}, "s1"), Result("text"))
        assert len(os.listdir(home / "spool")) == 1
        Timer(1, connection.close).start()
        assert ledger.before(make_transfer_call()).verdict == "allow"
    assert [row["tool"] for row in list_activity()] == ["Read"]
