"""The entry point: validate the arguments without Spark, run a command, set the exit status."""

import importlib.util
import logging
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from sparkrec import config
from sparkrec.cli import interrupts, parser
from sparkrec.errors import InputError
from sparkrec.evaluation import grid
from sparkrec.progress import log
lazy from sparkrec.cli.job import JobContext

COMMAND_MODULES = {
    "train": "train",
    "versions": "versions",
    "evaluate": "evaluate",
    "tune": "evaluate",
    "predict": "score",
    "recommend": "score",
    "similar": "score",
    "communities": "score",
    "explain": "explain",
    "report": "report",
}
REPORT_DEPENDENCIES = ("jinja2", "matplotlib")
_CORRUPT_FILE_PATTERN = re.compile(
    r"ChecksumException|CANNOT_READ_FILE_FOOTER|not a [Pp]arquet file|Malformed ORC"
    r"|verify page integrity|deserialize thrift"
    r"|Unexpected end of (ZLIB )?input stream|UnsupportedCharsetException"
)


def run(*command: str) -> None:
    # Some platforms treat any SystemExit as a failure, even with status 0.
    if status := main([*command, *sys.argv[1:]]):
        sys.exit(status)


def main(argv: Sequence[str]) -> int:
    """Run a command. Return 0 on success, 2 for invalid input or settings, and 1 otherwise."""
    stderr_handler = logging.StreamHandler(sys.stderr)
    log.addHandler(stderr_handler)
    log.setLevel(logging.INFO)
    try:
        with interrupts.handle_sigterm():
            _dispatch_command(parser.build_parser().parse_args(argv))
    except InputError as error:
        log.error("sparkrec: %s", error)
        return 2
    except KeyboardInterrupt:
        log.error("sparkrec: interrupted.")
        return 1
    except Exception as error:
        if "--verbose" in argv:
            raise
        return _report_failure(error)
    finally:
        log.removeHandler(stderr_handler)
    return 0


def _dispatch_command(arguments: Namespace) -> None:
    start_time = time.monotonic()
    if "config" in arguments:
        setting_values = config.read_settings(arguments.config, arguments.set)
        arguments.settings = config.build_settings(setting_values)
        for key in config.find_unused_keys(setting_values, arguments.settings):
            log.warning("The setting %s has no effect with these settings.", key)
        if arguments.command == "tune":
            arguments.trials = grid.expand_grid(setting_values, arguments.grid)
            if arguments.settings.is_implicit and arguments.metric in ("mae", "rmse"):
                raise InputError(f"Implicit feedback has no {arguments.metric}; use --metric ndcg.")
    if arguments.command == "report" and not all(
        map(importlib.util.find_spec, REPORT_DEPENDENCIES)
    ):
        raise InputError('report needs its extra. In the source directory: pip install ".[report]"')
    # The driver's matrices are small, and idle BLAS threads spin on cores that tasks need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    job = JobContext(arguments)
    module = importlib.import_module(f"sparkrec.cli.{COMMAND_MODULES[arguments.command]}")
    getattr(module, f"run_{arguments.command}")(job)
    log.info("Done in %.1f s.", time.monotonic() - start_time)


def _report_failure(error: Exception) -> int:
    """Log the first line and the root cause of a long Spark error, and return the exit status."""
    if task_input_error := re.search(r"sparkrec\.errors\.InputError: (.*)", str(error)):
        log.error("sparkrec: %s", task_input_error[1])
        return 2
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith("\t")]
    causes = [
        line for line in lines if re.match(r"(Caused by: |: )?[\w.$]+(Error|Exception)\b", line)
    ]
    summary = "\n".join(
        dict.fromkeys(line[:600] for line in [*lines[:1], *causes[:1], *causes[-1:]])
    )
    if _CORRUPT_FILE_PATTERN.search(str(error)):
        log.error("sparkrec: a file is damaged or cannot be read.\n%s", summary)
        return 2
    log.error(
        "sparkrec: failed with %s: %s\nUse --verbose for details.", type(error).__name__, summary
    )
    return 1
