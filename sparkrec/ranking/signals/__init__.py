"""Ranking signals, one per module. `protocol.py` defines the interface."""
