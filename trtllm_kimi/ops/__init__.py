"""Attention ops: functions on tensors and indices."""
