"""A ledger with rows in every table, and ways to tamper with one."""

import json
import os
import subprocess
from contextlib import closing
from decimal import Decimal
from hashlib import sha256
from itertools import count

from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger import policy
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.money import Money
from owl_ledger.model.policy import Budget
from owl_ledger.proof.checkpoint import sign_checkpoint
from owl_ledger.proof.tree import Frontier, hash_leaf
from owl_ledger.store.home import Home
from owl_ledger.store.rebuild import rebuild_tables, rewrite_mirror
from owl_ledger.store.signing import load_signer
from owl_ledger.store.store import open_database

START_TIME = 1_780_000_000


def make_numbered_transfer(number, session="s1"):
    return Call("send_usdc", {"to": f"0x{number + 1:040x}", "amount": "1.5"}, session, f"pay-{number}")


def make_numbered_result(number):
    return Result({"status": "success", "txHash": "0x" + sha256(b"%d" % number).hexdigest()})


def record_numbered_payment(ledger, number):
    assert ledger.before(make_numbered_transfer(number)).verdict == "allow"
    (record,) = ledger.after(make_numbered_transfer(number), make_numbered_result(number))
    return record


def log_named_payment(context, name, value="2", **fields):
    amount = {"value": value, "currency": "USD"}
    return log_payment(context, {"id": name, "service": {"name": "shop"}, "amount": amount, **fields})


def populate_ledger(home):
    """Payments, amendments that move totals, a refusal, an open reservation, a budget and activity."""
    with LedgerClient(home, clock=count(START_TIME).__next__) as ledger:
        policy.set_budget(ledger.context, Budget(Money(Decimal(1000), "USDC"), "day"))
        ledger.prompt("s1", "pay the suppliers")
        for number in range(4):
            ledger.after(
                Call("Read", {"path": f"private-{number}"}, "s1", f"read-{number}"), Result("text", number == 2)
            )
            record_numbered_payment(ledger, number)
        assert ledger.before(make_numbered_transfer(0)).verdict == "deny"
        assert ledger.before(make_numbered_transfer(9)).verdict == "allow"
        log_named_payment(ledger.context, "doubtful", status="unverified")
        log_named_payment(ledger.context, "other", status="unverified", timestamp="2026-01-05T10:00:00Z")
        resolve_payment(ledger.context, "other", False)
        resolve_payment(ledger.context, "doubtful", True, Money(Decimal("2.5"), "USD"))
        for number in range(12):
            ledger.after(Call("Bash", {"command": f"ls {number}"}, "s2"), Result(""))
        log_named_payment(ledger.context, "last", "7")


def verify_home(home, **trusted_inputs):
    return verify_ledger(LedgerContext(home), **trusted_inputs)


def join_problems(result):
    assert not result.valid
    return " ".join(map(str, result.problems))


def execute_sql(home, statement, *params):
    with closing(open_database(Home(home))) as db:
        if statement.startswith(("SELECT", "PRAGMA")):
            return db.fetch_all(statement, params)
        return db.execute(statement, params)


def find_payment_seq(home, payment_id):
    return execute_sql(home, "SELECT seq FROM payments WHERE id = ?", payment_id)[0][0]


def rebuild_hash_chain(lines):
    prev_hash = "sha256:genesis"
    for line in lines:
        line = line.replace(json.loads(line)["prev_hash"], prev_hash)
        prev_hash = "sha256:" + sha256(line.encode()).hexdigest()
        yield line


def forge_derived_data(home, *, sign):
    """Make every hash, table and mirror line consistent with the entries. With `sign`, sign them again."""
    with closing(open_database(Home(home))) as db:
        db.begin_write(durable=False)
        size = db.fetch_all("SELECT count(*) FROM entries")[0][0]
        rebuild_tables(db, size)
        rewrite_mirror(Home(home), db)
        if sign:
            tree = Frontier()
            for body, leaf in db.fetch_all("SELECT body, leaf FROM entries ORDER BY seq"):
                tree.append(leaf if body is None else hash_leaf(body.encode()))
            db.execute(
                "UPDATE head SET checkpoint = ?", (sign_checkpoint(load_signer(Home(home)), size, tree.compute_root()),)
            )
        db.commit()
        db.reclaim_space(vacuum=True)


def run_owl_in_home(*arguments, home=None, **options):
    environment = os.environ | ({"OWL_HOME": str(home)} if home else {})
    done = subprocess.run(["owl", *map(str, arguments)], env=environment, capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
