"""Name a file by a hash of all that decides its content."""

import json

import xxhash


def key_of(*parts: object) -> str:
    """Hash JSON-like values. Stored names depend on this, so it never changes within a format."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
