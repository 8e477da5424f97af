"""spark-submit [Spark options] jobs/tune.py [options]: the same as `sparkrec tune`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout runs uninstalled

from sparkrec.cli.main import run

run("tune")
