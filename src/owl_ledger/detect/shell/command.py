"""A simple command, and the programs that cannot pay."""

from typing import Final, NamedTuple

from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set


class Command(NamedTuple):
    # Unquoted, with the line's own variables expanded. Empty for a line of only assignments or redirections.
    words: tuple[str, ...]
    env: dict[str, str]  # Its prefix assignments, and variables that the line set earlier.
    redirects: tuple[tuple[str, str], ...] = ()  # (operator, target), such as (">>", "log") or ("2>&", "1").
    stdin: str | None = None  # A here-document, a here-string, or the piped output of `echo`.
    wrappers: tuple[str, ...] = ()  # Outermost first: ("sudo", "npx").
    repeat_count: int | None = 1  # An upper bound from enclosing loops; None if the line does not determine it.
    is_piped: bool = False  # Its input is another command's output.
    needs_success: bool = False  # It follows `&&`.
    is_captured: bool = False  # A substitution or a filter consumes its output.
    input_count: int | None = None  # The number of words piped into it, if known.

    @property
    def program(self) -> str:
        """The program name without its directory."""
        return self.words[0].rpartition("/")[2] if self.words else ""

    @property
    def is_read_only(self) -> bool:
        """Whether it runs a known read-only program. A local script such as `./open` only shares its name."""
        directory = self.words[0].rpartition("/")[0] if self.words else ""
        is_installed = not directory or directory.endswith("bin")
        return self.program in _LEDGER_SCRIPTS or (is_installed and self.program in READ_ONLY_PROGRAMS)


_LEDGER_SCRIPTS: Final = make_word_set("owl owl-ledger owl_ledger log-transaction.sh query-log.sh dashboard.sh")
# These read, move, build or test existing data. This ledger and other agents print payments that are already recorded.
READ_ONLY_PROGRAMS: Final = _LEDGER_SCRIPTS | make_word_set(
    """cat bat tac head tail less more grep egrep fgrep zgrep zcat rg ag ack sed awk gawk cut sort uniq wc tr tee jq yq
    diff cmp comm find fd ls tree stat file nl od xxd hexdump strings base64 column paste fold echo printf man which
    type whereis git gh glab hg svn jj cd pushd popd pwd cp mv rm mkdir rmdir touch ln chmod chown tar zip unzip gzip
    gunzip rsync scp sleep wait true false test set unset export exit date printenv history ps kill du df read
    sqlite3 psql mysql redis-cli journalctl dmesg systemctl helm terraform pdftotext pandoc open
    code vim nano pip pip3 apt apt-get brew shasum sha256sum md5sum basename dirname realpath seq patch
    pytest jest vitest mocha ava tox nox rspec phpunit bats ctest playwright cypress ruff mypy pyright flake8 pylint
    black eslint prettier biome tsc golangci-lint gofmt shellcheck gcc g++ clang rustc javac cmake webpack esbuild
    claude codex gemini ledger hledger"""
)


def is_read_only(line: str) -> bool:
    """Return True if `line` certainly runs only read-only programs. No parser is loaded."""
    if (
        "(" in line
        or "`" in line
        or contains_any(line, ("-exec", " -ok", " foreach ", "alias."))
        or (" -x " in line and contains_any(line, ("fd ", "git ")))
    ):
        return False
    commands = line.replace(">&", "").replace("&", "|").replace(";", "|").replace("\n", "|").split("|")
    return all(words[0] in READ_ONLY_PROGRAMS for command in commands if (words := command.split(None, 1)))
