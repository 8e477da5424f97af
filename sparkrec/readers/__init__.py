"""Spark scans of files, tables and DataFrames, returned as validated `InputRows`."""
