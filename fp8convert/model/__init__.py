"""What a model is made of, judged by names, shapes and its config. The families are data."""
