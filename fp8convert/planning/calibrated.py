"""What `--calibrate` found, as the summary, the manifest and the card tell it."""

from dataclasses import dataclass

from fp8convert.messages import counted


@dataclass(frozen=True, kw_only=True)
class HeldBack:
    """Two conversions' distance from the source, on text that no calibration saw."""

    text: str  # `general` is built in, and `own` is a part of the user's
    tokens: int
    plain_kl: float
    kl: float
    plain_top1: float
    top1: float

    @property
    def is_better(self) -> bool:
        return self.kl < self.plain_kl

    def describe(self) -> str:
        kind = "general text" if self.text == "general" else "the calibration text"
        return (
            f"KL {self.kl:.3g} calibrated and {self.plain_kl:.3g} plain, on {self.tokens:,} "
            f"held-back tokens of {kind}"
        )


@dataclass(frozen=True, kw_only=True)
class CalibratedRounding:
    method: str
    text: str  # its digest
    tokens: int
    applied: bool  # False if it was not better on all that was held back: the output is then plain
    weights: int  # that were calibrated
    nearest: int  # that are as in the plain model: the text did not reach them, or they were exact
    held_back: tuple[HeldBack, ...]

    def describe(self) -> str:
        if not self.applied:
            return "to nearest, since calibration was not better on the held-back text"
        rest = f"; {counted(self.nearest, 'weight')} to nearest"
        return f"calibrated on {self.tokens:,} tokens{rest if self.nearest else ''}"
