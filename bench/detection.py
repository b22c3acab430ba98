"""Detection time by result size."""

import json
import time
from collections.abc import Callable

from bench.timing import format_duration
from owl_ledger.detect.engine import analyze_call, analyze_result
from owl_ledger.model.call import Call, Result

SIZES = (10_000, 1_000_000, 10_000_000)
HASH = "0x" + "5c" * 32
PAID = f"Amount: 0.5 USDC\nTransaction confirmed: {HASH}\n"
ROW = json.dumps({"id": "row_1", "name": "a thing", "price": 12.5, "tags": ["a", "b"]})
SCRIPT = Call("Bash", {"command": "python job.py"})
SEND = Call("send_usdc", {"to": "0x" + "12" * 20, "amount": "5"})


def repeat_to_size(text: str, size: int) -> str:
    return text * (size // len(text))


WORKLOADS: dict[str, tuple[Call, Callable[[int], str]]] = {
    "a script's log, with no payment": (SCRIPT, lambda size: repeat_to_size("12:00:01 INFO copied a file\n", size)),
    "a script's log, ending in a payment": (SCRIPT, lambda size: repeat_to_size("step: copied a file\n", size) + PAID),
    "a payment that returns JSON": (
        SEND,
        lambda size: f'{{"hash":"{HASH}","rows":[{repeat_to_size(ROW + ",", size)}0]}}',
    ),
    "a payment that returns broken JSON": (SEND, lambda size: repeat_to_size('{"error":"paid ', size)),
}


def measure_analysis(call: Call, text: str) -> float:
    times = []
    for _ in range(5 if len(text) < SIZES[-1] / 2 else 1):
        started = time.process_time()
        analyze_result(call, Result(text), analyze_call(call))
        times.append(time.process_time() - started)
    return min(times)


def report_time_by_size() -> None:
    print("| Result | 10 KB | 1 MB | 10 MB | Time per byte, 10 MB against 1 MB |\n| --- | --- | --- | --- | --- |")
    for name, (call, build_result) in WORKLOADS.items():
        times = [measure_analysis(call, build_result(size)) for size in SIZES]
        print(f"| {name} | {' | '.join(map(format_duration, times))} | {times[2] / times[1] / 10:.1f}x |", flush=True)


if __name__ == "__main__":
    report_time_by_size()
