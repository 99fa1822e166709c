"""The job changes its folder, streams and logging, and looks at its environment."""

import contextlib
import io
import os
import sys

from tiny import Training

training = Training()
before = dict(os.environ)
os.chdir("/")
with contextlib.redirect_stdout(io.StringIO()) as text:
    training.run(lambda: (sys.getprofile(), sys.gettrace(), sys.getrecursionlimit()))
print(text.getvalue(), set(os.environ.items()) ^ set(before.items()))
