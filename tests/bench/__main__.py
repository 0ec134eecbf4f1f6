"""`make bench` runs the loads. `make bench ARGS="NAME ..."` runs another module of this package, or passes options."""

import runpy
import sys

module_name = sys.argv.pop(1) if len(sys.argv) > 1 and not sys.argv[1].startswith("-") else "throughput"
runpy.run_module(f"{__package__}.{module_name}", run_name="__main__", alter_sys=True)
