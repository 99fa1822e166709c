"""Whatever the job pickles loads, and runs, in a process that cannot import otelprof."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import nvtx
import safetensors.torch
import torch
from nvtx import push_range
from tiny import Training
from torch.multiprocessing import start_processes


class Slow(torch.optim.SGD):
    def step(self):
        return super().step()


class Net(torch.nn.Linear):
    @nvtx.annotate("forward", domain="net")
    def forward(self, x):
        push_range("inside")
        return super().forward(x)


training = Training(Net(4, 1), Slow)
schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(training.model.parameters()), 2)
functions = (start_processes, safetensors.torch.serialize_file, torch.save, torch.autograd.backward)
pickles = []


def pack():
    copy.deepcopy(training)
    pickle.dumps((training.optimizer.state_dict(), schedule.state_dict(), functions))
    pickles.append(cloudpickle.dumps((training, functions)))


training.run(pack)
WORKER = """
import pickle, sys, torch
sys.modules["otelprof"] = None
print([pickle.loads(data)[0].step(torch.ones(2, 4)) for data in pickle.load(sys.stdin.buffer)])
"""
sys.stdout.flush()
subprocess.run([sys.executable, "-c", WORKER], input=pickle.dumps(pickles), cwd=sys.path[0])
