"""These tests run on the CPU, also on a machine that has GPUs."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
