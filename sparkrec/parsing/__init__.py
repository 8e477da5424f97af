"""Format detection, column roles and row validation. Does not import pyspark."""
