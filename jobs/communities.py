"""spark-submit [Spark options] jobs/communities.py [options]: as `sparkrec communities`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout runs uninstalled

from sparkrec.cli.main import run

run("communities")
