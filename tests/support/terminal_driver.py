"""Drive a TUI: `terminal_driver.py PLAN COMMAND...`, where PLAN is a list of `[expected text, keys]`.

The screen is matched with its escapes and spaces removed.
"""

import json
import os
import pty
import re
import select
import sys
import termios
import time

TIMEOUT_SECONDS = 90


def main(plan, *command):
    pid, terminal = pty.fork()
    if not pid:
        os.execvpe(command[0], command, os.environ | {"TERM": "xterm-256color"})
    termios.tcsetwinsize(terminal, (40, 120))
    try:
        for expected, keys in json.loads(plan):
            read_until(terminal, expected, TIMEOUT_SECONDS)
            for key in keys:
                read_until(terminal, None, 1)  # Prompts ignore keys that come too soon.
                os.write(terminal, key.encode())
    finally:
        os.killpg(pid, 9)


def read_until(terminal, expected, seconds):
    output, text, deadline = b"", "", time.monotonic() + seconds
    while time.monotonic() < deadline:
        if select.select([terminal], [], [], 0.1)[0]:
            output += os.read(terminal, 65536)
            text = re.sub(r"\x1b\[[0-9;?<>]*[a-zA-Z]|\s", "", output.decode(errors="replace"))
            if expected and expected in text:
                return
    assert not expected, f"{expected!r} never appeared in {text[-1500:]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
