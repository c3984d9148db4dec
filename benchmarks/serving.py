"""`fsjax serve` on the loopback address: one client beside 32, with a row in each request."""

import argparse
import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import fsjax
from benchmarks import common

CLIENT_COUNT, REQUEST_COUNT = 32, 1600


@contextlib.contextmanager
def start_server(model, *options):
    """Yields the port of a server, and kills it afterwards."""
    command = [sys.executable, "-m", "fsjax", "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(next(line for line in process.stdout if "Ready" in line).rpartition(":")[2])
        finally:
            process.kill()


def post_all(port, bodies, content_type, client_count):
    """Returns each body's results, sent by clients that each keep one connection."""

    def post_share(first):
        connection, results = http.client.HTTPConnection("127.0.0.1", port), {}
        for index in range(first, len(bodies), client_count):
            connection.request("POST", "/score", bodies[index], {"Content-Type": content_type})
            results[index] = json.load(connection.getresponse())["results"]
        connection.close()
        return results

    with ThreadPoolExecutor(client_count) as pool:
        merged = {
            k: v for share in pool.map(post_share, range(client_count)) for k, v in share.items()
        }
    return [merged[index] for index in range(len(bodies))]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(5000 + REQUEST_COUNT, 10))
    ).add_prefix("x")
    detector = fsjax.Detector().fit(table[:5000])
    rows = [table[i : i + 1] for i in range(5000, len(table))]
    expected = detector.decision_function(table[5000:])
    seconds = np.median([common.time_call(detector.inspect, row)[0] for row in rows[:300]])
    encodings = {
        "application/json": lambda row: json.dumps(row.to_dict("records")),
        "text/csv": lambda row: row.to_csv(index=False),
    }
    common.print_header(
        "Body", "One client, rows/s", "32 clients, rows/s", "Ratio", "Overhead over `inspect`, ms"
    )
    with tempfile.TemporaryDirectory() as directory:
        detector.save(model := Path(directory, "model"))
        with start_server(model) as port:
            for content_type, encode in encodings.items():
                bodies, rates = [encode(row).encode() for row in rows], []
                for count, sent in ((1, bodies[:400]), (CLIENT_COUNT, bodies)):
                    taken, results = common.time_call(post_all, port, sent, content_type, count)
                    np.testing.assert_allclose(
                        [one[0]["score"] for one in results], expected[: len(sent)], 1e-3
                    )
                    rates.append(len(sent) / taken)
                overhead = 1000 * (1 / rates[0] - seconds)
                common.show(
                    content_type,
                    *(f"{rate:,.0f}" for rate in rates),
                    f"{rates[1] / rates[0]:.1f}",
                    f"{overhead:.1f}",
                )


if __name__ == "__main__":
    main()
