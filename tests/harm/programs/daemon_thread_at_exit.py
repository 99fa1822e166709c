"""The job ends while a daemon thread stands in a window."""

import threading

from tiny import Training

trained = threading.Event()


def train():
    Training().run(steps=6)
    trained.set()
    threading.Event().wait()


threading.Thread(target=train, daemon=True).start()
trained.wait()
