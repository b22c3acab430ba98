import json
import subprocess
import sys

import pytest

from tests.support.integrations import inject_ledger_fault

PROGRAM = r"""
import json, os, sys
from owl_ledger import Call, Ledger, Result
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import iterate_payments
from owl_ledger.model.query import PaymentQuery

def run_script(index):
    call = Call("Bash", {"command": f"python job{index}.py {'x' * 30000}"}, "s1")
    with Ledger() as ledger:
        if ledger.before(call).verdict != "allow":
            return False
        output = f"Amount: 0.5 USDC\nTransaction confirmed\nTransaction hash: 0x{os.urandom(32).hex()}"
        ledger.after(call, Result(output))
        return True

indexes = range(int(sys.argv[1]))
runs = [run_script(index) for _ in range(2) for index in indexes]
os.unlink(os.environ["OWL_HOME"] + "/filler")
runs += map(run_script, indexes)
print(json.dumps([sum(runs), len(list(iterate_payments(LedgerContext(), PaymentQuery())))]))
"""


@pytest.mark.parametrize(("script_count", "record_count"), [(1, 1), (18, 16)])
def test_script_pays_once_on_full_disk(home, script_count, record_count):
    with inject_ledger_fault(home, "full") as prefix:
        process = subprocess.run([*prefix, sys.executable, "-c", PROGRAM, str(script_count)], capture_output=True)
    assert json.loads(process.stdout or "null") == [script_count, record_count], process.stderr
