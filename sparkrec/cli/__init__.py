"""The commands, for `sparkrec COMMAND` and `spark-submit jobs/COMMAND.py` alike."""
