"""With every warning an error, nothing of ours or of torch's profiler raises one."""

import warnings

from tiny import Training

training = Training()
warnings.simplefilter("error")
training.run(steps=120)
