"""Starts one of the three programs for a launcher: `python -Pm shardwalk.launch trainer …`.

The programs have common names, and a user's own `trainer.py` on PYTHONPATH would be found first.
So they are imported from beside this package, under a name of our own.
"""

import runpy
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    programs = sys.modules["shardwalk_programs"] = types.ModuleType("shardwalk_programs")
    programs.__path__ = [str(Path(__file__).parents[2])]
    runpy.run_module(f"{programs.__name__}.{sys.argv.pop(1)}", run_name="__main__")
