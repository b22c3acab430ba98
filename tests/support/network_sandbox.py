"""Inside a new network namespace: bring up loopback, serve the mock model and provider, and run one command."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.support import mock_model, mock_provider

MODEL_PORT = 8401
TIMEOUT_SECONDS = 240
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def run_sandboxed(root, *command):
    root = Path(root)
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    model = mock_model.create_handler(json.loads((root / "scripts.json").read_text()), root / "results.jsonl")
    for port, handler in (
        (MODEL_PORT, model),
        (mock_provider.PORT, mock_provider.create_handler(root)),
    ):
        threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", port), handler).serve_forever, daemon=True).start()
    del os.environ["PYTHONPATH"]
    child = subprocess.Popen(command, start_new_session=True)
    try:
        return child.wait(TIMEOUT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(run_sandboxed(*sys.argv[1:]))
