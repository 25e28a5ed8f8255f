"""How an FP8 checkpoint names its scales and describes itself: one module for each format."""
