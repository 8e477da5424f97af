"""spark-submit [Spark options] jobs/recommend.py [options]: the same as `sparkrec recommend`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout runs uninstalled

from sparkrec.cli.main import run

run("recommend")
