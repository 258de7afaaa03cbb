"""A user's script. It proves a plan, and with the argument `train` it also runs it."""

import sys

import ppc
import torch

layers, loss_fn = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)], torch.nn.functional.mse_loss
x, y = torch.randn(8, 4), torch.randn(8, 1)
model = ppc.capture(layers, loss_fn, example=(x, y))
model.save("model.pb", world_size=2, pipeline=2, micro=4, accumulation=2)
ppc.compile(model, world_size=1, micro=4, accumulation=2).save("alone.pb")
plan = ppc.load_plan("alone.pb", model)
assert plan.proved
if sys.argv[1:] == ["train"]:
    pipe = ppc.Pipeline(plan, layers, loss_fn)
    torch.testing.assert_close(pipe.train_step(x, y), loss_fn(layers[1](layers[0](x)), y))
print(ppc.__file__)
