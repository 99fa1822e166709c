"""The job leaves with `os._exit`."""

import os

from tiny import Training

Training().run(steps=6)
os._exit(5)
