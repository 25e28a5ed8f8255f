"""The steps that commands share: find a model, check the options, plan, run, show progress."""
