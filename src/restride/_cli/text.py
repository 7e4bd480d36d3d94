"""Text from outside, made safe to show."""

from __future__ import annotations


def printable(text: str) -> str:
    """Control characters spelled out, so that a name cannot move a cursor or break a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def quoted_path(path: object) -> str:
    """As it was typed: `repr` would double the backslashes of Windows."""
    return f"'{printable(str(path))}'"
