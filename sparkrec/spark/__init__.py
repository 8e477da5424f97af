"""Spark infrastructure: the session, block tasks and messages, and DataFrame conversion."""
