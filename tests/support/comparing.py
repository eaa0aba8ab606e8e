import json


def rounded(document):
    """The order in which a mean is summed can change its last digit."""
    return json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.12g}"))
