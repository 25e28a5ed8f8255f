"""Decides every byte's place from headers and the config. Touches no file and no device."""
