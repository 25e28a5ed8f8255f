"""Two checkpoints side by side, or one against what it should be: `diff` and `verify`."""
