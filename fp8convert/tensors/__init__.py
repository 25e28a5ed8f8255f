"""The API for torch tensors in memory, for those who sync weights from a trainer to an engine."""
