"""The base class of host installers."""

import os
import shutil
import subprocess
import sys
import sysconfig
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, Final, Literal, NamedTuple

from owl_ledger.model.errors import NotFoundError
from owl_ledger.store.home import Home

PROGRAM: Final = "owl-ledger"


class Diagnostic(NamedTuple):
    level: Literal["ok", "warning", "failure"]
    subject: str
    text: str
    fix: str = ""


class HostInstaller(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    program: ClassVar[str]
    activation_hint: ClassVar[str]
    required_module: ClassVar[str] = ""
    directory: Path

    def is_present(self) -> bool:
        return self.directory.is_dir() or shutil.which(self.program) is not None

    def is_supported(self) -> bool:
        """Return False if the installer needs an extra that is missing."""
        return not self.required_module or find_spec(self.required_module) is not None

    def build_failure(self, text: str, fix: str = "") -> Diagnostic:
        return Diagnostic("failure", self.title, text, fix or f"owl install {self.name}")

    def check_program(self, program: str) -> list[Diagnostic]:
        try:  # An empty stream imports the package and writes nothing.
            subprocess.run([program, "hook", "stream"], input=b"", capture_output=True, timeout=30, check=True)
        except OSError, subprocess.SubprocessError:
            return [self.build_failure(f"The hook's program {program} is missing or does not start.")]
        return []

    def check_home(self, installed_home: str) -> list[Diagnostic]:
        if installed_home == (home := Home().path):
            return []
        text = f"Without OWL_HOME it uses the ledger in {installed_home}, not the one in {home}."
        return [Diagnostic("warning", self.title, text, f"Set OWL_HOME to it, or run `owl install {self.name}`")]

    def get_manual_step(self) -> str:
        """Return the step that the owner must perform because install could not, or ""."""
        return ""

    @abstractmethod
    def is_installed(self) -> bool: ...

    @abstractmethod
    def install(self) -> list[str]:
        """Return a description of each change; an empty list if the installation was current."""

    @abstractmethod
    def uninstall(self) -> bool:
        """Return whether anything was removed."""

    @abstractmethod
    def find_problems(self) -> list[Diagnostic]:
        """Return the reasons why the installed hook would not run."""


def get_env_path(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def find_owl_program() -> str:
    """Return the absolute path of this installation's `owl-ledger`: the host's PATH may lack it or have another."""
    directories = [Path(sys.argv[0]).absolute().parent, sysconfig.get_path("scripts"), *os.get_exec_path()]
    path = shutil.which(PROGRAM, path=os.pathsep.join(map(str, directories)))
    if not path:
        raise NotFoundError(f"The command {PROGRAM} is not installed beside this Python. Install the package with pip.")
    return os.path.abspath(path)
