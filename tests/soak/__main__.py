"""python -m tests.soak [--seconds 600] [--seed N]"""

import argparse
import random
import sys

from tests.soak.run import run_soak

parser = argparse.ArgumentParser(prog="python -m tests.soak")
parser.add_argument("--seconds", type=int, default=600)
parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
arguments = parser.parse_args()

print(f"soaking for {arguments.seconds} s with seed {arguments.seed}")
counts, failures = run_soak(arguments.seconds, arguments.seed)
print(", ".join(f"{name} {count}" for name, count in sorted(counts.items())))
print(*failures, f"{len(failures)} failures", sep="\n")
sys.exit(bool(failures))
