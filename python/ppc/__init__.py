"""Pipeline-parallel training whose schedule is proved before it runs.

model = ppc.capture(layers, loss_fn, example=(x, y))
plan = ppc.compile(model, pipeline=2, micro=4, accumulation=8, schedule="zb_v")
pipe = ppc.Pipeline(plan, layers, loss_fn)
optimizer = torch.optim.AdamW(pipe.parameters())
loss = pipe.train_step(x, y)
optimizer.step()
"""

import ppc_launcher

ppc_launcher.check_python_package()

from ppc._base.errors import Diagnostic, Error, Location  # noqa: E402
from ppc._base.values import TensorType  # noqa: E402
from ppc._capture.capture import capture, is_capturing  # noqa: E402
from ppc._capture.plan_files import load_plan  # noqa: E402
from ppc._checkpoint.checkpoint import load_checkpoint, save_checkpoint  # noqa: E402
from ppc._choice.choosing import compile  # noqa: E402
from ppc._cluster.background import Saving  # noqa: E402
from ppc._costs.costs import Cost  # noqa: E402
from ppc._model.captured import CapturedLayer, Tie  # noqa: E402
from ppc._model.data import Dim  # noqa: E402
from ppc._model.model import Model  # noqa: E402
from ppc._model.plan import Choice, Plan, Simulation, Stage  # noqa: E402
from ppc._model.settings import Settings  # noqa: E402
from ppc._split.split import split  # noqa: E402
from ppc._spread.spread import device_mesh, group  # noqa: E402
from ppc._train.loader import Loader  # noqa: E402
from ppc._train.pipeline import Pipeline  # noqa: E402
from ppc._train.scaler import GradScaler  # noqa: E402
from ppc._whole.parallelize import parallelize  # noqa: E402

__version__ = ppc_launcher.VERSION
__all__ = [
    "CapturedLayer",
    "Choice",
    "Cost",
    "Diagnostic",
    "Dim",
    "Error",
    "GradScaler",
    "Loader",
    "Location",
    "Model",
    "Pipeline",
    "Plan",
    "Saving",
    "Settings",
    "Simulation",
    "Stage",
    "TensorType",
    "Tie",
    "capture",
    "compile",
    "device_mesh",
    "group",
    "is_capturing",
    "load_checkpoint",
    "load_plan",
    "parallelize",
    "save_checkpoint",
    "split",
]
