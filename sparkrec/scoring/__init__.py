"""Distributed scoring: apply a method to each user partition of a model."""
