"""What a trainer does besides its steps works on sharded weights too."""

import copy
import io
import math

import peft
import ppc
import pytest
import ranks
import torch
import torch.distributed as dist
import transformers
from spread import jobs
from spread.test_own_collectives import STYLES, Block, data, made, pipeline
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module


def moves(rank, folder):
    """Each step is under another layout, and starts from the checkpoint of the one before."""
    reference = jobs.llama()
    expected = torch.optim.AdamW(reference.parameters(), **jobs.ADAM)
    layouts = {"pipeline": 1, "tensor": 2, "zero": 3}, {}, {"pipeline": 1, "zero": 1, "shard": 2}
    for step, layout in enumerate(layouts):
        pipe, _ = jobs.start(model := jobs.llama(), **layout)
        with pytest.raises(ppc.Error, match=r"pipe\.save_pretrained"):
            model.save_pretrained(folder / "part")
        optimizer = torch.optim.AdamW(pipe.parameters(), **jobs.ADAM)
        if step:
            ppc.load_checkpoint(folder / str(step - 1), pipe, optimizer)
        jobs.train(pipe, reference, [optimizer, expected], steps=[step])
        ppc.save_checkpoint(folder / str(step), pipe, optimizer, background=step == 0)
        if step != 1:
            pipe.save_pretrained(folder / "model")
            saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
            torch.testing.assert_close(
                saved.state_dict(), reference.state_dict(), rtol=0, atol=1e-4
            )
        pipe.close()


def test_a_checkpoint_resumes_under_other_layouts_and_the_saved_model_is_whole(tmp_path):
    ranks.run(4, moves, tmp_path)


def adapted(rank, folder):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, lora_alpha=0.2, target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    reference = with_lora(jobs.llama())
    with torch.device("meta"):
        model = jobs.llama()
    options = {"pipeline": 1, "tensor": 2, "zero": 3, "recompute": True}
    pipe, _ = jobs.start(with_lora(model), pretrained=folder / "base", **options)
    adapter = {name: x for name, x in reference.state_dict().items() if "lora" in name}
    pipe.load_state_dict(adapter, strict=False)
    jobs.train(pipe, reference)
    pipe.save_pretrained(folder / "adapter")
    saved = peft.PeftModel.from_pretrained(jobs.llama(), folder / "adapter")
    torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)


def test_lora_with_recomputation_on_a_model_that_is_loaded_in_parts(tmp_path):
    jobs.llama().save_pretrained(tmp_path / "base")
    ranks.run(4, adapted, tmp_path)


def matrices(module):
    return [each for each in module.parameters() if each.dim() == 2]


OPTIMIZERS = {
    "Muon": lambda module: torch.optim.Muon(matrices(module), lr=0.1, ns_steps=1),
    "fused Adam": lambda module: torch.optim.Adam(module.parameters(), 0.1, eps=1e-3, fused=True),
    "SGD": lambda module: torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, foreach=True),
}


def optimizers(rank):
    for name, make in OPTIMIZERS.items():
        layers = made(Block, Block)
        reference, scaler, (x, y) = copy.deepcopy(layers), ppc.GradScaler(), data(8)
        with pipeline(layers, STYLES, pipeline=1, tensor=2, zero=2) as pipe:
            ours, theirs = make(pipe), make(reference)
            own = slice(4 * pipe.data_rank, 4 * pipe.data_rank + 4)
            for _ in range(2):
                pipe.train_step(x[own], y[own], loss_scale=scaler.scale)
                scaler.step(pipe, ours)
                torch.nn.functional.mse_loss(reference(x), y).backward()
                theirs.step()
                pipe.zero_grad()
                reference.zero_grad()
            # Muon orthogonalises in bf16, and each further iteration would magnify its rounding.
            tolerance = 1e-3 if name == "Muon" else 1e-5
            for weight, expected in zip(pipe.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(weight.full_tensor(), expected, rtol=0, atol=tolerance)


def test_optimizers_and_loss_scaling():
    ranks.run(4, optimizers)


def refusals(rank):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    sharded, cut, layers = (made(Block, Block) for _ in range(3))
    fully_shard(sharded[1], mesh=mesh)
    with pytest.raises(ppc.Error, match=r"(?s)fully_shard.*zero=3"):
        pipeline(sharded, pipeline=1)
    parallelize_module(cut, mesh, STYLES)
    with pytest.raises(
        ppc.Error, match=r"(?s)`up\.weight` of layer `0`.*parallelize_module.*tensor=N"
    ):
        pipeline(cut, pipeline=1)
    with pipeline(late := made(Block, Block), pipeline=2):
        with pytest.raises(ppc.Error, match=r"(?s)fully_shard.*zero=3"):
            fully_shard(late[1 - rank], mesh=mesh)
        with pytest.raises(ppc.Error, match=r"(?s)parallelize_module.*tensor=N"):
            parallelize_module(late[1 - rank], mesh, {"up": STYLES["*.up"]})
    early = torch.optim.SGD(layers.parameters(), 0.1)
    with pipeline(layers, pipeline=1, zero=1) as pipe:
        pipe.train_step(*data(4))
        with pytest.raises(ppc.Error, match=r"pipe\.parameters\(\)"):
            early.step()
        with pytest.raises(ppc.Error, match="only this rank's part"):
            torch.save(layers.state_dict(), io.BytesIO())
        weight = copy.deepcopy(layers.state_dict())["0.up.weight"]
        assert weight.norm().item() == pytest.approx(weight.full_tensor().norm().item())
        weight.to_local()[0, 0] = math.nan if rank else 0
        assert (bool(weight.isnan().any()), bool(weight.isfinite().all())) == (True, False)
        with pytest.raises(ppc.Error, match="whole rows and columns"):
            torch.optim.Adafactor(pipe.parameters()).step()


def test_what_would_not_train_is_refused():
    ranks.run(2, refusals)
