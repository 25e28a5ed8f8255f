"""One function for each command. The command line and Python users both call these."""
