"""Text from outside, made safe to encode."""


def clean_text(text: str) -> str:
    """An escape can spell half a surrogate pair, and so can a file name. No encoder accepts one."""
    return text.encode(errors="replace").decode()
