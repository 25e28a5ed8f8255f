"""What each serving engine loads, as far as its source says: formats, skip lists and shapes."""
