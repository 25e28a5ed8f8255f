"""Programs that write the data which the package ships. Run them from the repository's root."""
