"""The job trains on in an exit handler, and in a thread that outlives the script."""

import atexit
import threading

from tiny import Training

training = Training()
training.run(steps=5)
atexit.register(training.run, steps=4)
threading.Thread(target=lambda: (threading.main_thread().join(), training.run(steps=1))).start()
