"""A record of what users get, for a grid of families, sources and options.

It uses only the public interface and builds its own inputs, so it runs against any release.
`python -m tests.guard --help` says how to check it, to see a difference in full, and to renew it.
"""
