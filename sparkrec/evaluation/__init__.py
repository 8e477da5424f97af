"""Offline evaluation: train/test splits, metrics, baselines and hyperparameter search."""
