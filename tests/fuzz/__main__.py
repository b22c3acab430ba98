"""Fuzz one parser with atheris: python -m tests.fuzz TARGET [SECONDS [EARLIER_CORPUS...]]."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["owl_ledger"]):
    from tests.fuzz.targets import TARGETS


def main(name="", seconds="600", *corpora):
    if name not in TARGETS:
        sys.exit(f"Usage: python -m tests.fuzz {'|'.join(TARGETS)} [SECONDS [EARLIER_CORPUS...]]")
    check, seeds = TARGETS[name]
    corpus = Path(tempfile.mkdtemp(prefix=f"owl-fuzz-{name}-"))
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed.encode())
    options = [str(corpus), *corpora, f"-max_total_time={int(seconds)}", "-timeout=10", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], *options], lambda data: check(data.decode(errors="surrogateescape")))
    atheris.Fuzz()


main(*sys.argv[1:])
