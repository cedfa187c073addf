"""Name a file by a hash of all that decides its content."""

import json

import xxhash


def key_of(*parts: object) -> str:
    """Hash JSON-like values. Stored names depend on this, so it never changes within a format."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def commit_name(place: tuple[str, ...], revision: int, content: str) -> str:
    """Of the names that start alike, the highest is current: a listing tells, with no file read."""
    return f"{key_of(place)}-{revision:06}-{content[:8]}"
