"""Runs several jobs in one launch, which saves starting PyTorch for each.

torchrun --nproc-per-node 4 in_turn.py fsdp2 experts
"""

import importlib
import sys

from common import run

run(*(importlib.import_module(name).main for name in sys.argv[1:]))
