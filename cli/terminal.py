"""Show users' text on a terminal as text, never as an instruction to it."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: chr(code).encode("unicode_escape").decode() for code in _CONTROLS}


def visible(text: str) -> str:
    """Spell out control characters and direction overrides, as in `\\n` or `\\x1b`."""
    return text.translate(_ESCAPES)
