"""Escape untrusted text."""


def escape_unprintable(value: object) -> str:
    """Return `value` as one line, with control characters and direction marks escaped."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
