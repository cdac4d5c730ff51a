"""The bundle format, scoring with it, and the server. Nothing here needs torch."""
