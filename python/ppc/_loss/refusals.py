"""Why a loss is refused, and what to write instead."""

from ppc._base.errors import Error, bad_input
from ppc._loss.rows import Obstacle

_OWN_MICROBATCHES = "a list of your own microbatches, as in train_step([(x1, y1), (x2, y2)])"
_STATE_THE_MEAN = (
    'pass Pipeline mean_over="rows", "tokens" or a function of y to say what it averages over, and '
    f"pass each step {_OWN_MICROBATCHES}"
)


def unreadable(obstacle: Obstacle) -> Error:
    message = f"ppc cannot tell what loss_fn divides by, since it {obstacle.reason}"
    return bad_input(message, _STATE_THE_MEAN, *filter(None, [obstacle.location]))


def unreadable_metrics(obstacle: Obstacle) -> Error:
    return bad_input(
        f"ppc cannot tell how the metrics of loss_fn add up, since it {obstacle.reason}",
        "return the loss alone; eval_step(return_outputs=True) gives the outputs",
    )


def uncut(obstacle: Obstacle, how: str) -> Error:
    own = f"pass {_OWN_MICROBATCHES}, each whole in itself; their losses are then averaged"
    return bad_input(
        f"{how} without changing the loss, since loss_fn {obstacle.reason}",
        f"{obstacle.remedy}; or {own}" if obstacle.remedy else own,
        *filter(None, [obstacle.location]),
    )


def given_divisor(field: str) -> Error:
    return bad_input(
        f"loss_fn divides a sum by `{field}`, which may count one part of the batch or all",
        "count inside loss_fn, as in `mask.sum()`",
    )


def changed() -> Error:
    return bad_input(
        "loss_fn now computes its results in another way than it did when the pipeline was made, "
        "so its microbatches would be weighed wrongly",
        "make a new Pipeline when the loss changes, or pass what changes as a tensor in y; if it "
        f"runs other code under ppc.is_capturing(), {_STATE_THE_MEAN}",
    )


def unread_branch(cause: str) -> Error:
    return bad_input(
        f"loss_fn takes a branch that fails without data ({cause}), so ppc cannot tell what it "
        "divides by there",
        f"compute with tensors in that branch, with no int() or NumPy; or {_STATE_THE_MEAN}",
    )


def changed_mask() -> Error:
    return bad_input(
        "loss_fn counts by a tensor that the layers now compute in another way than they did when "
        "the pipeline was made",
        "pass the mask in y, or make a new Pipeline when it changes",
    )


def branches(what: str) -> Error:
    return bad_input(
        f"loss_fn branches on a count, and {what}",
        "do without the branch, since `count.clamp(min=1)` keeps a divisor from zero; or only add "
        "a term under `if mask.any():`",
    )


def lacks_data() -> Error:
    return bad_input(
        "what loss_fn divides by cannot be counted from the data that the last stage was given",
        "pass both x and y on every rank; to predict without labels, pass any valid y",
    )
