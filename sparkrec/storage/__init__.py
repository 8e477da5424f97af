"""Hadoop file systems and the commit protocol for output directories."""
