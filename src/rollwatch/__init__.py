"""rollwatch watches LLM post-training runs by reading the logs they already write.

The public surface is the command line, the config file, the HTTP routes, the JSON and the metrics.
`__version__` aside, every Python name in this package is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
