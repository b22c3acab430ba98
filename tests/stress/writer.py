"""A writer that pays until it is killed and logs each acknowledgement. Its clock sometimes moves backward."""

import os
import random
import time
from contextlib import suppress
from hashlib import sha256
from itertools import count

from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.queries import get_activity_stats
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.model.errors import UnavailableError


def make_named_transfer(name):
    address = "0x" + sha256(f"to {name}".encode()).hexdigest()[:40]
    return Call("send_usdc", {"to": address, "amount": "1.5"}, "stress", name)


def derive_tx_hash(name):
    return "0x" + sha256(name.encode()).hexdigest()


def run_step(ledger, name, generator, acknowledge):
    """One step of each kind that an agent or an owner can take."""
    if generator.random() < 0.2:
        amount = {"value": "1", "currency": "USD"}
        log_payment(ledger.context, {"id": name, "service": {"name": "shop"}, "amount": amount, "status": "unverified"})
        acknowledge("logged", name)
        resolve_payment(ledger.context, name, True)
        acknowledge("resolved", name)
    elif ledger.before(make_named_transfer(name)).verdict == "allow":
        acknowledge("reserved", name)
        ledger.after(make_named_transfer(name), Result({"status": "success", "txHash": derive_tx_hash(name)}))
        acknowledge("paid", name)
    else:
        acknowledge("denied", name)
    ledger.after(Call("Read", {"path": name}, "stress", f"read {name}"), Result("text"))
    acknowledge("read", name)
    ledger.after(Call("search", {"query": name}, "stress"), Result("text"))  # Without an id, its rows are deferred.
    if generator.random() < 0.5:
        get_activity_stats(ledger.context)
    if generator.random() < 0.3:
        ledger.close(sign=generator.random() < 0.5)


def write_until_killed(home, writer, path):
    generator, file = random.Random(writer), os.open(path, os.O_WRONLY | os.O_APPEND)
    ledger = LedgerClient(home, clock=lambda: time.time() - generator.choice([0, 0, 0, 1, 90, 400]))
    for step in count():
        with suppress(UnavailableError):  # On a busy machine the wait for the lock can run out.
            run_step(
                ledger, f"{writer}-{step}", generator, lambda kind, name: os.write(file, f"{kind} {name}\n".encode())
            )
        # Leave the checks some of the processor, or the ledger grows faster than they can read it.
        time.sleep(generator.random() * 0.01)
