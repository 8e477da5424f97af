"""Ids, events, holdout splits, rating statistics and item features."""
