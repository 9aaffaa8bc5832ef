"""The version of the distribution, which every output records."""

__version__ = "0.2.0"
