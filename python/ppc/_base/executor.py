"""Loads the executor on first use, since it alone needs the PyTorch that ppc was built with."""

import functools
import importlib
from types import ModuleType

import ppc_launcher
import torch

from ppc._base.errors import bad_input
from ppc._base.spreading import SPLITTABLE


@functools.cache
def load_executor() -> ModuleType:
    """The module `ppc._native`."""
    if obstacle := ppc_launcher.executor_obstacle(torch.__version__):
        raise bad_input(*obstacle)
    native = importlib.import_module("ppc._native")
    for name, communicates in SPLITTABLE.items():
        native.declare_splittable(name, communicates)
    return native
