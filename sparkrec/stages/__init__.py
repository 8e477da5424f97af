"""The training stages, one per module: how each distributes its computation over Spark tasks."""
