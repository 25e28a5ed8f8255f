"""Changing an engine's code, in a way that shows when a newer version has moved it."""


def replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)
    setattr(owner, name, value)
