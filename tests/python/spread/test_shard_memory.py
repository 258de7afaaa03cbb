"""What a sharded rank holds, from the allocator's own records."""

import gc

import measuring
import ppc
import ranks
import torch


def measure(rank, zero, room, accumulation=4):
    """The proved peak, the measured one, and what is held between steps over an even share."""
    torch.manual_seed(0)
    layers, loss_fn, x, y = job = measuring.gpt(8, 500, width=128, length=8, blocks=12, tied=True)
    model = measuring.captured(job)
    settings = {"pipeline": 2, "micro": 8 // accumulation, "accumulation": accumulation}
    settings["zero"] = zero
    least = max(ppc.compile(model, **settings).simulate().peak_bytes)
    plan = ppc.compile(model, memory_bytes=int(room * least), **settings)
    assert any(line.startswith("the peak") for line in plan.proved), plan.assumed
    stage = plan.stages[rank // 2]
    share = sum(each.nbytes for i in stage.layers for each in layers[i].parameters()) / 2
    gc.collect()
    with measuring.record() as recording:
        layers, *_ = measuring.gpt(8, 500, width=128, length=8, blocks=12, tied=True)
        pipe = ppc.Pipeline(plan, layers, loss_fn)
        optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
        gc.collect()
        with torch.profiler.record_function("steps"):
            for _ in range(2):
                pipe.train_step(x, y)
                optimizer.step()
                optimizer.zero_grad()
            pipe.eval_step(x, y)
    levels = measuring.levels(recording, since="steps")
    pipe.close()
    return plan.simulate().peak_bytes[rank // 2], max(levels), levels[-1] / (3 * share)


def every_stage(rank):
    return [measure(rank, *each) for each in ((1, 1), (2, 1), (3, 1), (3, 2), (3, 1, 1))]


def test_the_proved_peak_holds_and_stage_3_keeps_an_even_share():
    for one, two, three, roomy, single in ranks.run(4, every_stage):
        for proved, measured, _ in (one, two, three, roomy, single):
            assert 0.75 * proved <= measured <= proved
        assert three[1] < two[1] < one[1]
        assert 1 <= three[2] <= 1.05 and 1 <= roomy[2] <= 1.05
