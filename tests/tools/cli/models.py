"""Model texts for the tests of the `ppc` command."""

HIDDEN = '{ name: "h" dtype: F32 shape: ["b", "8"] requires_grad: true }'


def chain(layers=4, ranks=2, microbatches=4, rest="", name="block"):
    cost = "cost { forward_us: 2 backward_input_us: 3 backward_weight_us: 1 activation_bytes: 64 }"
    middle = (
        f'layers {{ name: "{name}" repeat: {layers - 2} inputs {HIDDEN} outputs {HIDDEN} {cost} }}'
    )
    return f"""data {{ name: "x" dtype: F32 shape: ["b", "8"] }}
layers {{ name: "first" reads: "x" outputs {HIDDEN} {cost} }}
{middle if layers > 2 else ""}
layers {{ name: "last" inputs {HIDDEN} outputs {{ dtype: F32 requires_grad: true }} {cost} }}
cluster {{ nodes: 1 devices_per_node: {ranks} pipeline: {ranks} }}
batch {{ micro: 2 accumulation: {microbatches} }}
{rest}
"""
