"""Text from outside, made safe to encode."""


def clean_text(text: str) -> str:
    """Replace half surrogate pairs, which an escape or a file name can spell and no encoder accepts."""
    return text.encode(errors="replace").decode()


def toml_string(text: str) -> str:
    """Quote a text for a TOML file, with nothing in it that could steer a terminal."""
    if text.isprintable() and "\\" in text and "'" not in text:
        return f"'{text}'"
    return '"' + "".join(one if one.isprintable() and one not in '"\\' else f"\\U{ord(one):08x}" for one in text) + '"'
