"""Imports a Hugging Face config with ppc, and builds the same config with transformers."""

import json

CLUSTER = ("--nodes", 1, "--devices-per-node", 8, "--micro-batch", 1, "--dtype", "bf16")


def import_config(ppc, config, *words, status=0):
    """Returns the report, with the layers that were written, one for each repeat."""
    ppc.write("config.json", json.dumps(config))
    report = ppc.json(
        "import", "--hf-config", "config.json", *CLUSTER, *words, "-o", "out.json", status=status
    )
    if status != 0:
        return " ".join(f"{each['message']} {each['help']}" for each in report["diagnostics"])
    written = json.loads((ppc.folder / "out.json").read_text())
    layers = [each for each in written["layers"] for _ in range(each.get("repeat", 1))]
    return {**report, "layers": layers, "ties": written.get("ties", [])}


def build(ppc, config, model_class="AutoModelForCausalLM"):
    import torch
    import transformers

    path = ppc.write("reference/config.json", json.dumps(config))
    loaded = transformers.AutoConfig.from_pretrained(path.parent)
    chosen = getattr(transformers, model_class)
    with torch.device("meta"):
        return getattr(chosen, "from_config", chosen)(loaded)


def count(module):
    return sum(each.numel() for each in module.parameters())


def block_costs(report, field):
    return [float(each["cost"][field]) for each in report["layers"][1:-1]]
