"""Accuracy and performance benchmarks. From the repository root: python -m benchmarks.NAME"""
