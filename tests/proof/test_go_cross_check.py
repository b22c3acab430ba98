"""Cross-check checkpoints and proofs with Go's sumdb/note and sumdb/tlog, an independent implementation."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from owl_ledger.proof.checkpoint import sign_checkpoint
from owl_ledger.proof.note import encode_base64
from owl_ledger.proof.tree import prove_inclusion
from tests.support.merkle_tree import SIGNER, MemoryTree
from tests.support.requirements import require_available

DEBIAN_GOPATH = Path("/usr/share/gocode")
TREE = MemoryTree.from_size(66)
NOTES = [sign_checkpoint(SIGNER, size, root) for size, root in enumerate(TREE.roots)]


@pytest.fixture(scope="module")
def go_verifier(tmp_path_factory):
    go = require_available(shutil.which("go"), "Go (Debian's golang-go)")
    require_available((DEBIAN_GOPATH / "src/golang.org/x/mod/sumdb").is_dir(), "Debian's golang-golang-x-mod-dev")
    directory = tmp_path_factory.mktemp("go")
    offline_environment = {
        "GO111MODULE": "off",
        "GOPATH": str(DEBIAN_GOPATH),
        "GOCACHE": str(directory / "cache"),
        "CGO_ENABLED": "0",
    }
    source = Path(__file__).parent / "go" / "main.go"
    subprocess.run([go, "build", "-o", directory / "check", source], env=os.environ | offline_environment, check=True)

    def verify_claims(claims, key=SIGNER.verifier):
        lines = "\n".join(json.dumps(claim, default=encode_base64) for claim in claims)
        process = subprocess.run(
            [directory / "check", str(key)], input=lines, text=True, capture_output=True, check=True
        )
        return process.stdout.splitlines()

    return verify_claims


def build_inclusion_claim(index, size):
    proof = prove_inclusion(index, size, TREE.read_hash)
    return {"Checkpoint": NOTES[size], "Entry": TREE.leaves[index].decode(), "Index": index, "Proof": proof}


def test_go_accepts_every_checkpoint_and_proof(go_verifier):
    pairs = [(index, size) for size in range(len(NOTES)) for index in range(size)]
    claims = [build_inclusion_claim(index, size) for index, size in pairs]
    assert go_verifier(claims) == ["ok"] * len(claims)


def test_go_rejects_corrupt_proofs(go_verifier):
    claims = [
        build_inclusion_claim(5, 9) | {"Entry": "other"},
        build_inclusion_claim(5, 9) | {"Checkpoint": NOTES[9].replace("\n9\n", "\n10\n")},
    ]
    assert [output_line == "ok" for output_line in go_verifier(claims)] == [False] * 2
