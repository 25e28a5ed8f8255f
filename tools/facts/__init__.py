"""What the installed transformers says of each family, as data for the package."""
