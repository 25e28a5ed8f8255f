"""Checkpoints as files: headers, the index, local and Hub sources, the writer."""
