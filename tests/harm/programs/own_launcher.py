"""Children that train, fail, exit hard or are terminated, started in every way."""

import multiprocessing
import os
import subprocess
import sys

from tiny import Training


def train(ending=None):
    training = Training()
    print([training.step() for _ in range(8)], flush=True)
    if ending == "raise":
        raise KeyError("mine")
    if ending == "exit":
        os._exit(3)


if __name__ == "__main__" and sys.argv[1:]:
    print(os.environ.get("PYTHONPATH"), [name for name in os.environ if "PARENT" in name])
    train()
elif __name__ == "__main__":
    for way, ending in (("fork", "raise"), ("fork", "exit"), ("spawn", None)):
        child = multiprocessing.get_context(way).Process(target=train, args=(ending,))
        child.start()
        child.join()
        print(child.exitcode, flush=True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(train, [None])
    subprocess.run([sys.executable, __file__, "child"], check=True)
