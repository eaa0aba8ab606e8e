"""Comparing with what is known to be right."""

import json
import os
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rounded(document):
    """The order in which a mean is summed can change its last digit."""
    return json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.12g}"))


def golden(name, text):
    """The fixture that `text` should equal. UPDATE_GOLDEN=1 writes it anew, for you to review."""
    if os.environ.get("UPDATE_GOLDEN"):
        (FIXTURES / name).write_text(text)
    return (FIXTURES / name).read_text()
