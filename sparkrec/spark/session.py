"""Create and configure the SparkSession of a command."""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from sparkrec.errors import InputError
from sparkrec.spark import code_shipping, workers
from sparkrec.spark.pandas_warning import suppress_pandas_warning

JAVA_INSTALL_HINT = (
    "Spark needs Java 17 or later. Install it (Debian or Ubuntu: apt install default-jre-headless; "
    "macOS: brew install openjdk@17), and put it on PATH or set JAVA_HOME."
)
CANCEL_TIMEOUT_SECONDS = 10.0
# Always set, so that input parsing does not depend on the cluster's configuration.
REQUIRED_CONF = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.legacy.javaCharsets": "true",
    "spark.sql.legacy.parquet.nanosAsLong": "true",  # pandas writes nanosecond timestamps
}
# Defaults for local mode. The user's own values take precedence.
LOCAL_CONF = {
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
}
if os.name == "posix":
    LOCAL_CONF["spark.python.unix.domain.socket.enabled"] = "true"
    LOCAL_CONF[f"spark.executorEnv.{workers.DEDICATED_WORKERS_VARIABLE}"] = "1"


def start_session(app_name: str, verbose: bool = False) -> SparkSession:
    """Return the active session, or attach to the JVM of `spark-submit`, or start a local JVM.

    Under `spark-submit` the session uses its master and configuration.
    """
    if spark := SparkSession.getActiveSession():
        for key, value in REQUIRED_CONF.items():
            spark.conf.set(key, value)
    elif "PYSPARK_GATEWAY_PORT" in os.environ:
        spark = _create_session(app_name, verbose)
    else:
        _require_java()
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        submit_arguments = os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
        if "driver-memory" not in submit_arguments and "driver.memory" not in submit_arguments:
            os.environ.setdefault("SPARK_DRIVER_MEMORY", "2g")
        with _capture_stderr(not verbose):
            spark = _create_session(app_name, verbose)
    code_shipping.ship_package(spark)
    return spark


def _create_session(app_name: str, verbose: bool) -> SparkSession:
    SparkContext._ensure_initialized()  # only then does a SparkConf see the user's settings
    with suppress_pandas_warning():  # the first JVM call imports `pyspark.testing`, which warns
        conf = SparkConf()
    conf.setIfMissing("spark.master", "local[*]").setIfMissing("spark.app.name", app_name)
    if not verbose:
        conf.setIfMissing("spark.log.level", "OFF").set("spark.ui.showConsoleProgress", "false")
    if conf.get("spark.master", "").partition("[")[0] == "local":
        for key, value in LOCAL_CONF.items():
            conf.setIfMissing(key, value)
        conf.setIfMissing("spark.driver.host", "localhost")
    conf.setAll(list(REQUIRED_CONF.items()))
    return SparkSession.builder.config(conf=conf).getOrCreate()


def cancel_jobs() -> None:
    """Cancel all Spark jobs, so that no task writes to a directory during its cleanup.

    Wait at most CANCEL_TIMEOUT_SECONDS for the running tasks to stop.
    """
    if (context := SparkContext._active_spark_context) is None:
        return

    def cancel_and_wait() -> None:
        with suppress(Exception):  # the signal may have terminated the JVM too
            context.cancelAllJobs()
            tracker = context._jsc.statusTracker()
            while any(executor.numRunningTasks() for executor in tracker.getExecutorInfos()):
                time.sleep(0.05)

    # A signal can interrupt a Py4J call of the main thread, whose connection is then unusable.
    thread = threading.Thread(target=cancel_and_wait, daemon=True)
    thread.start()
    thread.join(CANCEL_TIMEOUT_SECONDS)


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=str(Path(java_home) / "bin") if java_home else None):
        location_text = f" in JAVA_HOME ({java_home})" if java_home else ""
        raise InputError(f"Java was not found{location_text}. {JAVA_INSTALL_HINT}")


@contextmanager
def _capture_stderr(is_enabled: bool) -> Iterator[None]:
    """Redirect stderr to a temporary file if `is_enabled`.

    A JVM started in the context inherits the redirection for its lifetime. If it fails to start,
    raise InputError with the end of its output.
    """
    if not is_enabled:
        yield
        return
    with tempfile.TemporaryFile() as capture_file:
        original_stderr = os.dup(2)
        os.dup2(capture_file.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            capture_file.seek(0)
            stderr_tail = capture_file.read().decode(errors="replace").strip()[-600:]
            raise InputError(f"Spark did not start. {JAVA_INSTALL_HINT}\n{stderr_tail}") from error
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
