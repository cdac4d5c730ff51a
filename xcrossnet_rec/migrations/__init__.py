"""Turn what earlier releases stored into today's form, as it is opened.

No other package knows the past. A migration works on plain files and values, and imports none of
today's classes, so that it stays right when they change.
"""
