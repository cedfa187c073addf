"""Notice repeated texts and ids, in a few bytes per document."""

from xxhash import xxh3_64_digest

BUCKETS = 1 << 18
_KEY = 5  # bytes of the hash in an entry; its other bits choose the bucket
_ENTRY = _KEY + 1  # the last byte is the count
_FULL = 255


class Tally:
    """Counts strings by a 58-bit hash, in 6 bytes each where a dict takes over 100.

    Among ten million strings, the chance that any new one passes for a repeat is under 1 in 5,000.
    That one is then numbered as a repeat, and still kept. A true repeat is never missed.
    """

    def __init__(self) -> None:
        self._buckets = [b""] * BUCKETS  # bytearrays would hold a third more in spare room
        self._beyond_full: dict[bytes, int] = {}

    def add(self, text: str) -> int:
        """Count `text`, and return how often it was added before."""
        digest = xxh3_64_digest(text.encode())
        key, index = digest[:_KEY], int.from_bytes(digest) % BUCKETS
        bucket = self._buckets[index]
        at = bucket.find(key)
        while at >= 0 and at % _ENTRY:
            at = bucket.find(key, at + 1)
        if at < 0:
            self._buckets[index] = bucket + (key + b"\x01")
            return 0
        count = bucket[at + _KEY]
        if count < _FULL:
            self._buckets[index] = bucket[: at + _KEY] + bytes([count + 1]) + bucket[at + _ENTRY :]
            return count
        count = self._beyond_full.get(digest, _FULL)
        self._beyond_full[digest] = count + 1
        return count


class UniqueIds:
    """Hands out ids, each once: a repeat becomes `id#2`, `id#3` and so on."""

    def __init__(self) -> None:
        # Places cannot repeat, so no tally is kept until the source gives an id of its own.
        self._tally: Tally | None = None
        self._last_untallied: dict[str, int] = {}

    def of_place(self, name: str, number: int) -> str:
        if self._tally:
            return self.of(f"{name}:{number}")
        self._last_untallied[name] = number
        return f"{name}:{number}"

    def of(self, wanted: str) -> str:
        self._tally = self._tally or Tally()
        while earlier := self._tally.add(wanted) + self._was_a_place(wanted):
            wanted = f"{wanted}#{earlier + 1}"
        return wanted

    def _was_a_place(self, wanted: str) -> bool:
        if not self._last_untallied:
            return False
        name, _, number = wanted.rpartition(":")
        last = self._last_untallied.get(name, 0)
        return number.isdecimal() and len(number) < 20 and 0 < int(number) <= last
