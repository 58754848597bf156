"""The resource server's Prometheus metrics.

Each worker process counts for itself, under its own `worker` label. No label holds text that a client chose.
"""

import os

from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)


class Metrics:
    def __init__(self, max_sessions: int) -> None:
        self._registry = registry = CollectorRegistry()
        labels = ["worker", "env", "route"]
        self._requests = Counter("tokengym_requests", "Requests answered.", [*labels, "status"], registry=registry)
        self._seconds = Histogram(
            "tokengym_request_seconds", "Time to answer a request.", labels, buckets=_BUCKETS, registry=registry
        )
        self._endings = Counter("tokengym_episodes", "Sessions ended.", ["worker", "env", "ending"], registry=registry)
        self._store_up = Gauge("tokengym_store_up", "Whether the store answers.", registry=registry)
        Gauge("tokengym_max_sessions", "The limit on sessions.", registry=registry).set(max_sessions)
        registry.register(PROCESS_COLLECTOR)

    def count_request(self, env: str, route: str, status: int, seconds: float) -> None:
        worker = os.getpid()
        self._requests.labels(worker, env, route, status).inc()
        self._seconds.labels(worker, env, route).observe(seconds)

    def count_ending(self, env: str, ending: str) -> None:
        self._endings.labels(os.getpid(), env, ending).inc()

    def render(self, live_sessions: int | None) -> bytes:
        """Return the text of a scrape. `live_sessions` is None if the store is down, and its gauge is then left out."""
        self._store_up.set(live_sessions is not None)
        from_store = CollectorRegistry()
        if live_sessions is not None:
            Gauge("tokengym_sessions", "Live sessions in the store.", registry=from_store).set(live_sessions)
        return generate_latest(self._registry) + generate_latest(from_store)
