"""Cleanup: moving freeable copies to a trash directory in the library, and back.

`planning` selects the files, `journal` records them before the first move, and `execution` moves
and restores them. No file is ever deleted or overwritten.
"""
