"""The kinds of column. Nothing here imports torch."""

import xcrossnet_rec.config  # noqa: F401  (it imports the kinds, which import its base: it goes first)
