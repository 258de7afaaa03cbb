"""A pipeline whose steps take the batches of the unsplit model."""

from typing import Any

import torch
from torch.utils.data import default_collate

from ppc._base.errors import bad_input
from ppc._model.plan import Plan
from ppc._split.pieces import ModelLoss
from ppc._split.split import Split
from ppc._train.loader import Loader
from ppc._train.pipeline import Pipeline
from ppc._whole.batches import Form, MicrobatchCollator, plain


class ModelPipeline(Pipeline):
    """With the model's own loss, the batch is both `x` and `y`."""

    def __init__(
        self, plan: Plan, split: Split, loss: ModelLoss, form: Form, **options: Any
    ) -> None:
        super().__init__(plan, split.pieces, loss, **options)
        self._form = form
        self._has_own_loss = split.shared.program.has_own_loss
        self._has_y = not self._has_own_loss and bool(plan.model and plan.model.y.types)

    def loader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Loader:
        micro = self.plan.micro if options.get("training", True) else self.plan.eval_micro
        collate = options.pop("collate_fn", None) or default_collate
        collator = MicrobatchCollator(collate, self._form, micro, self._has_y)
        return super().loader(dataset, batch_size, collate_fn=collator, **options)

    def _as_pair(self, batch: Any) -> Any:
        return batch if self._has_y else (batch, None)

    def _is_listed(self, x: Any, y: Any) -> bool:
        return self._form.is_list(x)

    def _given(self, x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        form = self._form
        if self._has_own_loss and y is not None:
            if not isinstance(form.example, tuple):
                raise bad_input(
                    "the step was given a y, but the model computes its own loss",
                    "put the labels in the batch, as in the example; or pass parallelize a loss_fn",
                )
            x, y = (x, y), None
        if isinstance(x, tuple | list) and y is None and self._has_y:
            x, y = form.as_x_and_y(x)
        if isinstance(form.example, tuple) and isinstance(x, torch.Tensor):
            x = (x,)
        if form.is_list(x):
            x = list(map(plain, x))
            return x, x if self._has_own_loss else y
        x = plain(x)
        y = x if self._has_own_loss else y
        micro = self.plan.micro if training else self.plan.eval_micro
        if form.attends_over_rows and form.rows(x) > micro:
            raise bad_input(
                f"the model attends along the first axis of `{form.main}`, so cutting that into "
                f"microbatches of {micro} would change its results",
                "put the batch on the first axis, and transpose inside the model; or pass a list "
                "of microbatches that are each whole in themselves",
            )
        if not form.without_rows or (parts := form.cut(x, y, micro)) is None:
            return x, y
        self._loss.check_cut(form.rows(x), training)
        job = self.plan._proof.job
        feed = job.train if training else job.eval
        parts = [each for each in parts if not (feed and feed.drops and form.rows(each[0]) < micro)]
        return [each for each, _ in parts], [each for _, each in parts]
