"""Each trial has a thread of its own, which ends before, in or after a window."""

import threading

from tiny import Training

for steps in (4, 1, 1, 1, 1, 5):
    thread = threading.Thread(target=lambda steps=steps: Training().run(steps=steps))
    thread.start()
    thread.join()
print(threading.enumerate() == [threading.main_thread()])
