"""The stored model: manifests, stage directories and versions. Does not import Spark."""
