"""External requirements of tests. A missing one skips the test by name, and fails it in CI."""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
BIN = Path(sys.executable).parent


def require_available(resource, name):
    if resource:
        return resource
    if os.environ.get("CI"):
        pytest.fail(f"{name} is missing, and no test may skip in CI")
    pytest.skip(f"needs {name}")


def require_shared_directory():
    directory = ROOT.parent / "shared"
    require_available(directory.is_dir(), "the reference directory ../shared")
    return directory
