"""tokenweir: a local language model behind HTTP."""

__version__ = "0.2.0"
