"""The `owl` commands that an agent may run. Any other is owner-only."""

from typing import Final

from owl_ledger.protection.paths import WRITES_HOME

OWL_PROGRAMS: Final = ("owl", "owl-ledger")

# An empty tuple allows any subcommand.
_ALLOWED: Final[dict[str, tuple[str, ...]]] = {
    "ledger": ("list", "stats", "export", "clear"),
    "spend": ("list", "summary", "add", "export", "review", "statement"),
    "budget": ("list",),
    "limits": ("show",),
    "patterns": ("list", "test", "draft", "check"),
    "policy": ("export", "test"),
    "dashboard": ("start", "stop", "status", "url"),
    "config": ("show", "path"),
    "alerts": ("list",),
    "rate": ("list",),
    **dict.fromkeys(("verify", "checkpoint", "key", "receipt", "doctor", "demo", "mcp", "reconcile"), ()),
    # Commands of OWL, whose program is also called `owl`.
    **dict.fromkeys(("terminal", "tunnel", "alert", "report", "dryrun", "web", "reset"), ()),
}
_OWNER_FLAGS: Final = {"ledger": ("--purge",), "reconcile": ("--apply", "--link", "--save-layout")}


def check_owl_command(arguments: tuple[str, ...]) -> str | None:
    """Return the restricted action in the arguments of `owl`, or None."""
    if arguments[:1] == ("run",):  # The shell parser unwraps it, so this is reached only from inline code.
        index = next((index for index, word in enumerate(arguments) if word in OWL_PROGRAMS), len(arguments))
        return check_owl_command(arguments[index + 1 :])
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    command, subcommand, *_ = [*(word for word in arguments if not word.startswith("-")), "", ""]
    if not command or _has_switch(options, "--help"):
        return None
    if command == "reset" and "--all" in options:  # OWL's command deletes the directory that is also the home.
        return WRITES_HOME
    if command == "import" and _has_switch(options, "--dry-run"):
        return None
    if (command, subcommand) == ("mcp", "proxy"):  # Like a hook, it reports results, and so can release a call.
        return "run `owl mcp proxy`"
    if command not in _ALLOWED:
        return f"run `owl {_sanitize_word(command)}`"
    if subcommand and _ALLOWED[command] and subcommand not in _ALLOWED[command]:
        return f"run `owl {command} {_sanitize_word(subcommand)}`"
    for flag in _OWNER_FLAGS.get(command, ()):
        if any(option.partition("=")[0] == flag for option in options):
            return f"run `owl {command}{' clear' * (command == 'ledger')} {flag}`"
    return None


def _has_switch(options: tuple[str, ...], switch: str) -> bool:
    """Return whether `switch` is present and is not another option's value, as in `--note --help`."""
    if switch not in options:
        return False
    before = ("", *options)[options.index(switch)]
    return not before.startswith("-") or "=" in before or before in ("--json", "--yes", "--purge", "--apply")


def _sanitize_word(word: str) -> str:
    """Return `word` if it is safe to quote in a denial."""
    return word if len(word) <= 24 and word.isascii() and word.replace("-", "").isalpha() else "..."
