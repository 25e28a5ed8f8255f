"""The command line: flags in, tables and exit codes out."""
