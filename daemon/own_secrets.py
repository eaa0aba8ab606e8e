"""This process's own token and webhook URLs. They may have no known shape, and a job or a trainer may print them."""

from collections.abc import Iterable

from rollwatch.processors import masking

_SHORTEST_PATH = 16  # a shorter one is a route such as /api/alerts, and no key

_secrets: list[str] = []  # longest first, since one may hold another


def keep(secrets: Iterable[str | None]) -> None:
    """Mask these for as long as we run. HTTP clients quote a URL's path alone, so that is masked too."""
    known = set(_secrets)
    for secret in filter(None, secrets):
        path = "/" + secret.partition("://")[2].partition("/")[2]
        known |= {secret, path} if len(path) >= _SHORTEST_PATH else {secret}
    _secrets[:] = sorted((one for one in known if len(one) >= masking.SHORTEST_SECRET), key=len, reverse=True)


def mask(text: str) -> str:
    """Mask our secrets, and anyone else's."""
    return masking.mask(text, _secrets)


def removed_from(lines: bytes) -> bytes:
    """Blank our secrets in a read, before any format cuts it. The length is kept, since binary records state theirs."""
    for secret in (one.encode(errors="surrogateescape") for one in _secrets):
        lines = lines.replace(secret, b"*" * len(secret))
    return lines


def removed_from_each(records: list[bytes]) -> list[bytes]:
    """Do the same for a binary file's records, which are many and small."""
    whole = b"".join(records) if _secrets else b""
    return records if removed_from(whole) == whole else list(map(removed_from, records))
