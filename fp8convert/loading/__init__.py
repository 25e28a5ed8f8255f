"""`verify --load`: an installed engine's own loader, fed a checkpoint's headers.

All but `ask.py` runs in the engine's Python, which may have none of our dependencies.
"""
