"""A signal is blocked while a checkpoint is written, and then collected."""

import os
import signal
import time

from tiny import Training


def collect():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    number = signal.sigwait({signal.SIGTERM})
    return number, sorted(signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM}))


Training().run(collect)
