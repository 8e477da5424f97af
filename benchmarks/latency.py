"""Measure `Recommender` latency and print JSON. `benchmarks.serving` runs it as a subprocess.

python benchmarks/latency.py MODEL REQUESTS.json
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def measure_latency(handler: Callable[[Any], object], requests: Iterable[Any]) -> list[float]:
    """Call `handler` on each request; return the median and 95th percentile in milliseconds."""
    latencies = []
    for request in requests:
        start_time = time.perf_counter()
        handler(request)
        latencies.append(1e3 * (time.perf_counter() - start_time))
    return [statistics.median(latencies), statistics.quantiles(latencies, n=20)[-1]]


def main(model_directory: str, requests_file: str) -> None:
    requests = json.loads(Path(requests_file).read_text())
    users, baskets = requests["users"], requests["baskets"]
    pairs = [(user, basket[0]) for user, basket in zip(users, baskets, strict=False)]
    start_time = time.perf_counter()
    from sparkrec import Recommender

    model = Recommender.load(model_directory)
    model.recommend(user=users[0])
    cold_start_seconds = time.perf_counter() - start_time
    latencies = {
        "Another user's list": measure_latency(lambda user: model.recommend(user=user), users[1:]),
        "A basket": measure_latency(lambda basket: model.recommend(items=basket), baskets),
        "A prediction": measure_latency(lambda pair: model.predict([pair[0]], [pair[1]]), pairs),
        "Similar items": measure_latency(lambda pair: model.similar(pair[1]), pairs[:50]),
        "An explanation": measure_latency(lambda pair: model.explain(*pair), pairs[:50]),
    }
    if "pyspark" in sys.modules:
        raise SystemExit("Recommender must not import pyspark, but it is in sys.modules.")
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_gb = max_rss / 1e9 * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"first": cold_start_seconds, "later": latencies, "gb": peak_gb}))


if __name__ == "__main__":
    main(*sys.argv[1:])
