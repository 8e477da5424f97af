"""The paper and hybrid methods: training choices and per-partition scoring, without Spark."""
