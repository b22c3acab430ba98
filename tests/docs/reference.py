"""Write docs/commands.md from the commands' own help."""

import click

from owl_ledger.cli.main import main
from tests.support.requirements import ROOT

PAGE = ROOT / "docs/commands.md"


def _render_sections(command, name, parent):
    context = click.Context(
        command, parent, name, terminal_width=110, max_content_width=110, **command.context_settings
    )
    level = "###" if parent and parent.parent else "##"
    yield f"{level} {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for child_name in command.list_commands(context) if isinstance(command, click.Group) else ():
        child = command.get_command(context, child_name)
        if not child.hidden:
            yield from _render_sections(child, child_name, context)


def render_reference():
    return "\n".join(
        ["# Commands\n\nWritten by `make docs` from each command's `--help`.\n", *_render_sections(main, "owl", None)]
    )


if __name__ == "__main__":
    PAGE.write_text(render_reference())
