"""The job lists its threads, joins them all, and has a fault of ours logged meanwhile."""

import os
import shutil
import threading
import time

from tiny import Training


def join_all():
    others = [thread for thread in threading.enumerate() if thread != threading.main_thread()]
    for thread in others:
        thread.join()
    return len(others), threading.active_count()


Training().run(join_all)
shutil.rmtree(os.environ["OTELPROF_SPOOL_DIR"], ignore_errors=True)
time.sleep(1.5)
Training().run(join_all)
