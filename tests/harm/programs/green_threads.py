"""gevent patches the standard library first."""

from gevent import monkey

monkey.patch_all()

import subprocess  # noqa: E402
import time  # noqa: E402

import gevent  # noqa: E402
import torch  # noqa: E402
from tiny import Training  # noqa: E402


def fetch(number):
    with torch.profiler.record_function("fetch"):
        time.sleep(0.01)
    return number


def fetch_all():
    done = gevent.joinall([gevent.spawn(fetch, number) for number in range(3)])
    return sorted(job.value for job in done), subprocess.call(["true"])


training = Training()
training.run(fetch_all, steps=6)
gevent.spawn(training.run, fetch_all).join()
