"""Runs a plan on this rank's PyTorch modules."""

from __future__ import annotations

import itertools
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch

from ppc._base.errors import Error, bad_input
from ppc._base.executor import load_executor
from ppc._base.layers import Layer, Layers, LossFunction, read_layers
from ppc._base.spreading import Styles
from ppc._cluster import distributed, dry_run
from ppc._cluster.background import finish_saving
from ppc._loss.loss import Loss
from ppc._loss.mean_over import MeanOver, StatedMean
from ppc._model.plan import Plan
from ppc._spread.cutting import refuse_distributed
from ppc._spread.spread import GROUPS, Spread
from ppc._train import clipping, materialize
from ppc._train.batches import Batcher, concatenate
from ppc._train.declared import read_setting
from ppc._train.loader import Loader
from ppc._train.part import Part
from ppc._train.runner import Runner, match_ties, parameters_of, read_interfaces
from ppc._train.sharing import Prepared, Sharing
from ppc._train.streams import LayerStreams

if TYPE_CHECKING:
    from ppc import _native


class Pipeline(Part):
    """This rank's part of a model. Every rank makes the same calls, in the same order.

    As a module it holds only this rank's layers, under their names in the unsplit model.

    When a call fails, the rank at fault raises its own exception and the others raise `ppc.Error`.
    Parameters and gradients stay as they were, and the pipeline cannot be used again.

    Args:
        plan: From `ppc.compile` or `ppc.load_plan`.
        layers: All of them, as captured. This rank's are moved to its device, and not copied.
        loss_fn: As captured.
        mean_over: What `loss_fn` averages over: "rows", "tokens" (the elements of `y` other than
            `ignore_index`), or a function from a microbatch's `y` to its count. Default: worked
            out from `loss_fn`. One that contradicts `loss_fn` is refused.
        autocast: The dtype to run under. Default: as captured.
        device: Default: the GPU that the layers are on, or else this rank's GPU if there is one.
        init: Fills the own tensors of a module that was on the meta device. Default: its
            `reset_parameters`.
        pretrained: A folder of safetensors, or a name on the Hugging Face hub, from which this
            rank loads its own layers; see `load_pretrained`.
        timeout: Seconds that a call may go without progress.
        startup_timeout: The same for this constructor.
        trace: Record a timeline for `write_trace`.
        tp_plan, sequence_parallel, experts: As captured, for a plan loaded without its model.
    """

    def __init__(
        self,
        plan: Plan,
        layers: Layers,
        loss_fn: LossFunction,
        *,
        mean_over: MeanOver | None = None,
        ignore_index: int | None = None,
        autocast: torch.dtype | None = None,
        device: torch.device | str | None = None,
        init: materialize.Initializer | None = None,
        pretrained: str | os.PathLike[str] | None = None,
        timeout: float = 600,
        startup_timeout: float = 600,
        trace: bool = False,
        tp_plan: Mapping[str, Any] | None = None,
        sequence_parallel: bool = False,
        experts: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(plan, Plan):
            raise bad_input(
                f"a {type(plan).__name__} is not a plan", "pass what ppc.compile returns"
            )
        if not (0 < timeout < 1e9 and 0 < startup_timeout < 1e9):
            raise bad_input(
                "a timeout is out of range", "give a positive, finite number of seconds"
            )
        native = load_executor()
        given = read_layers(layers, loss_fn)
        self.plan = plan
        # The code around the blocks of a split model belongs to no stage, and has a mode too.
        self._around = list(dict.fromkeys(root for layer in given for root in layer.around))
        self.device = distributed.choose_device(device, given)
        self._autocast = autocast or plan.autocast
        self._loss_scale = 1.0  # by which the present gradients are multiplied
        options: dict[str, Any] = {
            "timeout": timeout,
            "startup_timeout": startup_timeout,
            "trace": bool(trace),
            "broadcast_parameters": not plan._axes.cuts_parameters,
        }
        styles = plan.model._styles if plan.model else Styles(tp_plan, sequence_parallel, experts)
        refusal: Exception | None = None
        try:
            interfaces = read_interfaces(plan, given)
            self._check_layers(given, styles)
            stated = StatedMean(mean_over, ignore_index, interfaces.target)
            with Spread([], None, Styles(), self.device).running():
                setting = read_setting(plan, given, interfaces, self.device, self._autocast)
                self._loss = loss = Loss(setting, stated)
            self._batcher = Batcher(
                plan._proof.job, interfaces.layouts[0], interfaces.target, loss.check_cut
            )
            options |= {"count_size": loss.count_size, "metric_size": loss.metric_size}
            ties = match_ties(plan, given)
        except Exception as error:
            refusal = error  # Raised now, it would leave the other ranks waiting.
        self._streams = streams = LayerStreams()
        runners: dict[int, Runner] = {}
        channels: dict[int, _native.Channel] = {}

        # The executor calls this once the ranks have met, so all of them hear of a failure in it.
        def make_runner(index: int) -> Runner:
            if refusal:
                raise refusal
            if not runners:
                rank = next(stage.rank for stage in plan.stages if index in stage.layers)
                own = {
                    i: given[i] for each in plan.stages if each.rank == rank for i in each.layers
                }
                self._spread = Spread(given, plan._axes, styles, self.device, channels.__getitem__)
                self._place(given, sorted(own), where, init, pretrained)
                working = self._shards.working if self._shards else lambda each: each
                for i, layer in own.items():
                    parameters = parameters_of(layer, ties, self._spread, working)
                    runners[i] = Runner(
                        plan, layer, i, interfaces, parameters, loss, streams, self._spread
                    )
                    if dry_run.is_running():
                        vars(runners[i])["forward"] = dry_run.moving_data(
                            runners[i].forward, self.device
                        )
            return runners[index]

        try:
            where = distributed.rendezvous(plan.world_size, self.device, startup_timeout)
            options["device"] = str(self.device)
            options |= dry_run.executor_options(self.device) if dry_run.is_running() else {}
            self._executor: _native.Executor = native.Executor(
                plan._proof, where, make_runner, options
            )
        finally:
            if refusal:  # It comes before whatever else went wrong.
                raise refusal
        # Also at exit, or ranks that are still in their last call would take this one for dead.
        self._close = weakref.finalize(self, self._executor.close)
        self.pipeline_rank, self.data_rank = self._executor.position()
        chose_replicas = plan.choice and plan.choice.chose_replicas and plan.data > 1
        self._sharing = Sharing(plan, self._executor, self.device) if chose_replicas else None
        self.tensor_rank = where.rank % plan.tensor
        channels |= {each: self._executor.in_layers(each) for each in GROUPS.values()}
        self._last_runner = runners.get(len(given) - 1)
        if not self.has_outputs:
            loss.leave_to_last_stage()
        if self._shards:
            self._shards.connect(self._executor)
        with self._stopping_all_on_error() if self._shards else nullcontext():
            self._register(given, sorted(runners), ties, where, timeout)
        if plan.pipeline > 1:
            clipping.guard(self)

    def _check_layers(self, layers: list[Layer], styles: Styles) -> None:
        for layer in layers:
            refuse_distributed(layer.module, layer.title)
        axes = self.plan._axes
        with (
            Spread.pretending(layers, axes, styles, self.device).in_place()
            if axes.tensor * axes.expert > 1
            else nullcontext()
        ):
            self.plan._check_layers(layers, self.device)
        self.plan._check_costs(layers, self.device, styles)

    @property
    def has_outputs(self) -> bool:
        """Whether this rank holds the last layer."""
        return self._last_runner is not None

    def loader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Loader:
        """This replica's batches of a dataset, the same on all its ranks. Each pass is an epoch.

        Args:
            dataset: The whole of it, on every rank. It needs `__len__` and `__getitem__`.
            batch_size: The rows of one replica. Default: those of one step.
            options: `shuffle`; `seed`, for the order and the augmentations; `training=False`, for
                the sizes of evaluation; and DataLoader's, such as `collate_fn` and `num_workers`.
        """
        loader = Loader(self.plan, self._executor, dataset, batch_size, **options)
        self._loaders.add(loader)
        if self._sharing:
            loader._follow = self._sharing.follow
        return loader

    def train_step(
        self, x: Any, y: Any = None, *, total_weight: float | None = None, loss_scale: float = 1.0
    ) -> Any:
        """Adds the gradient of the loss over all replicas to `.grad`.

        Returns what `loss_fn` would for the whole batch: the loss, or `(loss, metrics)`.

        Args:
            x: This replica's whole batch, or a list of microbatches, or a list of `(x, y)` pairs.
            y: Likewise. A rank may pass None for what its layers do not read.
            total_weight: To accumulate one mean over several calls: their rows in all, or what
                else `mean_over` counts.
            loss_scale: Multiplies the gradients, but not the result; see `GradScaler`.
        """
        with dry_run.training_step(self), self._stopping_all_on_error():
            self._before_training()
            if loss_scale != self._loss_scale and any(
                p.grad is not None for p in self.parameters()
            ):
                self._rescale(loss_scale)
            x, y = self._given(x, y, training=True)
            microbatches = self._batcher.prepare(self._executor, x, y, training=True)
            is_listed = self._batcher.is_listed(x, y)
            self._loss.check_parts(len(microbatches) if is_listed else 1)
            if self._sharing:
                microbatches = self._sharing.for_training(microbatches, is_listed)
            total, counts = self._loss.begin_step(microbatches, is_listed, total_weight)
            with self._gradients(), self._step(training=True):
                loss = self._executor.train_step(
                    microbatches,
                    total,
                    loss_scale,
                    counts,
                    self._loss.take_totals,
                    self._loss.terms,
                )
            if self._shards:
                self._shards.check_layers_kept_them()
        self._loss_scale = loss_scale
        return self._loss.read(loss, self._executor.metrics(), training=True)

    def eval_step(self, x: Any, y: Any = None, *, return_outputs: bool = False) -> Any:
        """What `loss_fn` gives over all replicas, in eval mode, for a batch of any size.

        With `return_outputs`, gives `(loss, outputs)`. Where `has_outputs` holds, these are the
        last layer's: joined for a batch, and a list for a list. On other ranks they are None.
        """
        if not return_outputs:
            return self._evaluate([(x, y)], self._sharing)
        # Each replica owes all outputs of the batch that it was given, but the loss counts it once.
        once = self._evaluate([(x, y)], self._sharing) if self._sharing else None
        outputs: list[Any] = []
        if self._last_runner:
            self._last_runner.outputs = outputs
        try:
            loss = self._evaluate([(x, y)], None)
        finally:
            if self._last_runner:
                self._last_runner.outputs = None
        loss = loss if once is None else once
        if self._last_runner is None:
            return loss, None
        return loss, outputs if self._is_listed(x, y) or not outputs else concatenate(outputs)

    def evaluate(self, batches: Iterable[Any]) -> Any:
        """What `loss_fn` gives over a whole pass. Replicas may differ in their batch counts."""
        are_shares = isinstance(batches, Loader)
        return self._evaluate(map(self._as_pair, batches), self._sharing, are_shares)

    def _as_pair(self, batch: Any) -> Any:
        return batch

    def _given(self, x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        """In the form of the plan's data."""
        return x, y

    def _is_listed(self, x: Any, y: Any) -> bool:
        return self._batcher.is_listed(x, y)

    def _evaluate(
        self, batches: Iterable[tuple[Any, Any]], sharing: Sharing | None, are_shares: bool = False
    ) -> Any:
        if self.plan.model and self.plan.model.eval_fault:
            raise Error([self.plan.model.eval_fault])
        size = self.plan.accumulation
        with self._stopping_all_on_error(), self._eval_mode():
            self._before_evaluation()
            prepared = map(self._for_evaluation, itertools.count(), batches)
            shared = sharing.for_evaluation(prepared, are_shares) if sharing else prepared
            for microbatches, is_listed in shared:
                for start in range(0, max(1, len(microbatches)), size):
                    part = microbatches[start : start + size]
                    self._loss.begin_evaluation(part, is_listed)
                    with self._step(training=False):
                        self._executor.eval_step(part)
            with self._step(training=False):  # It runs fillers while other replicas go on.
                loss = self._executor.finish_eval(self._loss.terms)
            if sharing:
                sharing.check_pass()
        return self._loss.read(loss, self._executor.metrics(), training=False)

    def _for_evaluation(self, number: int, batch: tuple[Any, Any]) -> Prepared:
        x, y = self._given(*batch, training=False)
        microbatches = self._batcher.prepare(self._executor, x, y, training=False)
        is_listed = self._batcher.is_listed(x, y)
        self._loss.check_parts(number + (len(microbatches) if is_listed else 1))
        return microbatches, is_listed

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clips by the norm over the whole model, and returns that norm on every rank.

        It first takes out any loss scale. Gradients that are not finite are left as they are.
        """
        with self._stopping_all_on_error(), self._gradients():
            norm, overflow = self._executor.clip(max_norm, self._loss_scale)
        if not overflow:
            self._loss_scale = 1.0
        return self._loss.scalar(math.inf if overflow and math.isfinite(norm) else norm)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Rank 0 writes all ranks' timelines since the last such call, for Perfetto."""
        self._executor.write_trace(os.fspath(path))

    def close(self) -> None:
        """Frees the connections and buffers. That also happens on deletion, and at exit."""
        try:
            finish_saving()
        finally:
            self._close()

    def train(self, mode: bool = True) -> Self:
        for each in self._around:
            each.train(mode)
        super().train(mode)
        return self

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise bad_input("a pipeline has no forward of its own", "call train_step or eval_step")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._abandon(error)
        self.close()

    def _abandon(self, error: BaseException) -> None:
        self._executor.abandon(f"{type(error).__name__}: {error}")

    def _rescale(self, loss_scale: float) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None and 0 < loss_scale < math.inf:
                parameter.grad.mul_(loss_scale / self._loss_scale)

    @contextmanager
    def _stopping_all_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon(error)
            raise

    def _gradients(self) -> AbstractContextManager[None]:
        return self._shards.lending_gradients() if self._shards else nullcontext()

    @contextmanager
    def _step(self, training: bool) -> Iterator[None]:
        with self._precision(), self._streams.step(training=training), self._spread.running():
            yield

    @contextmanager
    def _precision(self) -> Iterator[None]:
        """One region spans the step, so that each weight is cast once for all microbatches."""
        kind = self.device.type
        around = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if self.plan._knows_autocast and (self._autocast or around) != self.plan.autocast:
            raise bad_input(
                f"autocast is {self._autocast or around} here, but the model was captured with "
                f"{self.plan.autocast}, and the types that ranks exchange depend on it",
                "pass the same autocast= to ppc.capture or ppc.parallelize",
            )
        if self._autocast is None:
            yield
            return
        torch.clear_autocast_cache()  # An enclosing region may hold casts of older weights.
        with torch.autocast(kind, self._autocast):
            yield

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        roots = (self, *self._around)
        modes = [(module, module.training) for root in roots for module in root.modules()]
        self.eval()
        # This fused path keeps whole score matrices, which the memory proof does not count.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            for module, training in modes:
                module.training = training
