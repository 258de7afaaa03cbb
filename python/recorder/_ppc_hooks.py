"""Hooks PyTorch so that each rank logs its communication.

Every collective, send and receive of a ProcessGroup goes through an operator in the dispatcher's
`c10d` namespace, whether Python or C++ calls it. A kernel for the BackendSelect key runs for all
of them, on every thread and in every mode, just before the device's own kernel.

A fault of the recorder must not change the run. It is logged as a gap, as is a hook that could not
be installed, and `ppc verify` never passes a trace with a gap.
"""

import atexit
import builtins
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from _ppc_calls import OPERATORS, describe_call, tensors_in
from _ppc_log import Log, describe, module_of
from _ppc_patches import Patches, wrap
from _ppc_steps import StepCounter

# These call C++ that posts collectives and waits for them before it returns.
_BLOCKING_CALLERS = ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _failure(status: Any) -> SystemExit | None:
    """What to log for an exit status, if it is not success."""
    if status is None or (isinstance(status, int) and status == 0):
        return None
    handled = sys.exc_info()[1]
    if isinstance(handled, Exception):
        return SystemExit(f"{status}, after {describe(handled)}")
    return SystemExit(status)


def _returned(frame: FrameType) -> bool:
    """Only a finished frame's last instruction tells a return from an exception."""
    import opcode

    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _storage_of(tensor: Any) -> int:
    """What PyTorch files a functional call's Work under. Empty tensors share one address."""
    return int(tensor.untyped_storage()._cdata)


class Group(NamedTuple):
    number: int
    name: str
    ranks: list[int]
    backend: str


class _ThreadState(threading.local):
    depth = 0  # of nested batches
    batch: tuple[int, ...] = ()
    latest_post: int | None = None
    # Keeps the Python object of the latest Work alive until the caller has been handed it.
    latest_work: Any = None


class Recorder:
    def __init__(self, c10d: Any, folder: str) -> None:
        self._c10d = c10d
        self._torch: Any = sys.modules["torch"]
        self._folder = folder
        self._log: Log | None = None
        self.patches = Patches(self._torch)
        self._thread = _ThreadState()
        self._is_hooked = False
        self._reset()

    def _reset(self) -> None:
        self._posts = 0
        self._group_count = 0
        self._groups: Any = weakref.WeakKeyDictionary()  # from a ProcessGroup to its Group
        self._on_cpu: dict[int, Group] = {}  # by number: what a group is to a CPU tensor
        self._post_of: Any = weakref.WeakKeyDictionary()  # from a Work or a Future
        self._any_source: set[int] = set()
        self._filling: dict[int, list[int]] = {}  # from a storage to its functional calls
        self._steps = StepCounter()
        self._step = 0
        self._collected: Any = weakref.WeakKeyDictionary()  # from a Future to several posts
        # The latest sys.exit, if it was a failure: with its site and the program's outermost frame.
        self._exit: tuple[SystemExit, int, FrameType] | None = None

    @contextlib.contextmanager
    def _or_gap(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._log is None:
                print(f"ppc record: cannot record {what}: {describe(error)}", file=sys.stderr)
            else:
                self._log.write("gap", why=f"{what}: {describe(error)}")

    # Groups

    def init_process_group(self, initialize: Any, *args: Any, **kwargs: Any) -> Any:
        """The log starts in `new_group`. If that failed, it starts here, to say so."""
        before = self._log
        result = initialize(*args, **kwargs)
        if self._log is before:
            with self._or_gap("init_process_group"):
                self._start(self._c10d.get_rank(), self._c10d.get_world_size())
                raise RuntimeError("the recorder did not see the group being made")
        return result

    def new_group(self, create: Any, *args: Any, **kwargs: Any) -> Any:
        post, group = None, None
        with self._or_gap("a new group"):
            import inspect

            given = inspect.signature(create).bind(*args, **kwargs).arguments
            ranks, size = list(given["global_ranks_in_group"]), given["group_size"]
            if not ranks:
                self._start(given["group_rank"], size)
            if self._log is not None and given["group_rank"] is not None:
                members, eager = ranks or list(range(size)), given.get("device_id") is not None
                group = self._add_group(given["group_name"], members, given["backend"], eager)
                operation = "new_group" if ranks else "init_process_group"
                post = self._post({"op": operation}, group.number)
        # NCCL connects on first use, so only the other backends block here.
        with self._waiting(post if group is not None and "nccl" not in group.backend else None):
            result = create(*args, **kwargs)
        if group is not None:
            with self._or_gap("a new group"):
                self._groups[result[0]] = group
        return result

    def _start(self, rank: int, world: int) -> None:
        self.end()
        self._reset()
        self._log = Log(self._folder, rank, world, str(self._torch.__version__))
        wrap(sys, "excepthook", self._excepthook)
        self.hook_calls()
        for failure in self.patches.failures:
            self._log.write("gap", why=failure)

    def hook_calls(self) -> None:
        if not self._is_hooked:
            self._is_hooked = True
            self._hook_operators()
            self._hook_waits()

    def _add_group(self, name: str, ranks: list[int], backend: str, eager: bool = False) -> Group:
        assert self._log is not None
        if backend == "undefined":  # PyTorch chooses by the machine's accelerator.
            backend = self._c10d.BackendConfig(backend)
        group = Group(self._group_count, str(name), ranks, str(backend))
        self._group_count += 1
        self._log.write(
            "group",
            id=group.number,
            name=group.name,
            ranks=ranks,
            backend=group.backend,
            eager=eager,
        )
        return group

    def _group(self, boxed: Any, device: str) -> Group:
        """With "cpu:gloo,cuda:nccl", a CPU tensor takes another transport, with its own order."""
        handle = self._c10d.ProcessGroup.unbox(boxed)
        if handle not in self._groups:  # made by split_group, for instance
            ranks = self._c10d.get_process_group_ranks(handle)
            backend = self._c10d.get_backend(handle)
            self._groups[handle] = self._add_group(handle.group_name, ranks, backend)
        group: Group = self._groups[handle]
        if device != "cpu" or "," not in group.backend:
            return group
        if group.number not in self._on_cpu:
            backends = dict(pair.split(":") for pair in group.backend.split(","))
            self._on_cpu[group.number] = (
                self._add_group(group.name + " on CPU", group.ranks, backends["cpu"])
                if "cpu" in backends and len(set(backends.values())) > 1
                else group
            )
        return self._on_cpu[group.number]

    # Posts

    def _hook_operators(self) -> None:
        with self.patches.attempt("the dispatcher"):
            if tuple(map(int, self._torch.__version__.split(".")[:2])) < (2, 11):
                raise RuntimeError(f"PyTorch {self._torch.__version__} is older than 2.11")
            present = set(self._torch._C._dispatch_get_all_op_names())
            names = set(OPERATORS)
            # One that is new to the recorder leaves a gap when it is called.
            for schema in (each for each in present if each.startswith("c10d::")):
                if "ProcessGroup" in self._torch._C._dispatch_dump(schema):
                    names.add(schema.partition("::")[2])
            for name in sorted(names):
                self.patches.operator("c10d", name, functools.partial(self._call, name))
            self._hook_functional_operators(present)

    def _hook_functional_operators(self, present: set[str]) -> None:
        self.patches.operator("_c10d_functional", "wait_tensor", self._wait_tensor)
        later = {"isend": self._functional_send, "batch_p2p_ops": self._functional_batch}
        for name, around in later.items():
            if f"_c10d_functional::{name}" in present:  # PyTorch 2.11 has neither.
                self.patches.operator("_c10d_functional", name, around)

    def _call(self, name: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
        post, arguments = None, {}
        with self._or_gap(name):
            names = (argument.name for argument in operator._schema.arguments)
            arguments = dict(zip(names, args, strict=False)) | kwargs
            if (device := tensors_in(args)[0].device.type) != "meta":
                group = self._group(arguments["process_group"], device)
                post = self._post(describe_call(name, arguments, group.ranks), group.number)
        try:
            with self._waiting(post if name == "monitored_barrier_" else None):
                result = self.patches.call_device_kernel(operator, args, kwargs)
        except Exception as error:
            if self._log is not None and post is not None and name != "monitored_barrier_":
                self._log.write("refused", id=post, error=describe(error))
            raise
        if post is not None and result is not None:
            with self._or_gap(name):
                self._follow(name, post, arguments, result, sys._getframe().f_back)
        return result

    def _in_backward(self) -> bool:
        return bool(self._torch._C._current_graph_task_id() != -1)

    def _in_background(self) -> bool:
        """Autograd's threads work while the main thread waits for them, so they count as it."""
        return threading.current_thread() is not threading.main_thread() and not self._in_backward()

    def _post(self, fields: dict[str, Any], group: int) -> int:
        assert self._log is not None
        with self._log.lock:
            post, self._posts = self._posts, self._posts + 1
            self._thread.latest_post = post
            if self._thread.depth > 0:
                self._thread.batch += (post,)
                fields["batch"] = self._thread.batch[0]
            if isinstance(error := sys.exc_info()[1], Exception):
                fields["handling"] = describe(error)
            self._log.write("post", id=post, group=group, site=self._log.here(), **fields)
        return post

    def _follow(self, name: str, post: int, arguments: Any, result: Any, caller: Any) -> None:
        """Arranges to see the wait that ends a post."""
        work = self._c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        module = module_of(caller) if caller is not None else None
        if name == "recv_any_source_":
            self._any_source.add(post)
        if work is None:  # NCCL ran it on the caller's stream, or it is part of a batch.
            if self._thread.depth == 0:
                self._waited(post)
        elif module in _BLOCKING_CALLERS:
            self._waited(post, seen_to_end=False)
        elif module == "torch._ops":
            filled = tensors_in(arguments[OPERATORS[name][2] or OPERATORS[name][1] or "tensor"])
            for tensor in filled:
                self._ends_with(tensor, post)
        elif self._in_backward() and module in (None, "torch.autograd.graph"):
            self._wait_after_backward(post)
        else:
            self._post_of[work] = post
            self._thread.latest_work = work

    def _ends_with(self, tensor: Any, post: int) -> None:
        """Notes that `wait_tensor` on this tensor waits for a post."""
        posts = self._filling.setdefault(_storage_of(tensor), [])
        if post not in posts[-1:]:
            posts.append(post)

    def _functional_send(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Its result is an empty tensor to wait on."""
        self._thread.latest_post = None
        result = self.patches.call_device_kernel(operator, args, kwargs)
        if self._thread.latest_post is not None:
            with self._or_gap("isend"):
                self._ends_with(result, self._thread.latest_post)
        return result

    def _functional_batch(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """What torch.compile makes of batch_isend_irecv. It groups its posts in C++."""
        earlier = len(self._thread.batch) if self._thread.depth > 0 else 0
        results = self.batch(self.patches.call_device_kernel, operator, args, kwargs)
        with self._or_gap("batch_p2p_ops"):
            for post, tensor in zip(self._thread.batch[earlier:], results, strict=False):
                self._ends_with(tensor, post)
        return results

    def batch(self, issue: Any, *args: Any, **kwargs: Any) -> Any:
        self._open_batch()
        try:
            return issue(*args, **kwargs)
        finally:
            self._thread.depth -= 1

    def _open_batch(self) -> None:
        if self._thread.depth == 0:
            self._thread.batch = ()
        self._thread.depth += 1

    def _start_coalescing(self, start: Any, *args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        self._open_batch()

    def _end_coalescing(self, end: Any, *args: Any, **kwargs: Any) -> Any:
        self._thread.depth = max(0, self._thread.depth - 1)
        work = end(*args, **kwargs)
        if self._thread.batch and work is not None:
            self._post_of[work] = self._thread.batch[0]
        elif self._thread.batch:
            self._waited(self._thread.batch[0])
        return work

    # Waits

    def _hook_waits(self) -> None:
        hook = self.patches.function
        hook(self._c10d, "Work.wait", self._wait)
        hook(self._c10d, "Work.get_future", self._get_future)
        hook(self._torch, "_C.Future.wait", self._wait)
        hook(self._torch, "_C._collect_all", self._collect_all)
        hook(self._c10d, "ProcessGroup._start_coalescing", self._start_coalescing)
        hook(self._c10d, "ProcessGroup._end_coalescing", self._end_coalescing)
        with self.patches.attempt("the steps of optimizers"):
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._count_step)

    @contextlib.contextmanager
    def _waiting(self, post: int | None, work: Any = None) -> Iterator[None]:
        log = self._log
        if log is None or post is None:
            yield
            return
        background = {"background": True} if self._in_background() else {}
        log.write("wait", id=post, site=log.here(), **background)
        try:
            yield
        except Exception as error:
            log.write("done", id=post, error=describe(error))
            raise
        source = {}
        if post in self._any_source:
            with self._or_gap("the source of a receive"):
                source = {"source": work._source_rank()}
        log.write("done", id=post, **source)

    def _waited(self, post: int, seen_to_end: bool = True) -> None:
        """Logs a wait that happens in C++."""
        if self._log is not None:
            self._log.write("wait", id=post, site=self._log.here(), implied=True)
            if seen_to_end:
                self._log.write("done", id=post)

    def _wait_after_backward(self, post: int) -> None:
        """DDP waits for its reductions in a callback that it queues after this one."""
        engine = self._torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: self._waited(post, seen_to_end=False))

    def _wait(self, wait: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        self._thread.latest_work = None
        with contextlib.ExitStack() as waits:
            for post in self._collected.get(work) or [self._post_of.get(work)]:
                waits.enter_context(self._waiting(post, work))
            return wait(work, *args, **kwargs)

    def _collect_all(self, collect: Any, futures: Any) -> Any:
        """torch.futures.wait_all and collect_all wait for one Future that stands for many."""
        future = collect(futures)
        with self._or_gap("a list of futures"):
            self._collected[future] = [self._post_of.get(each) for each in futures]
        return future

    def _get_future(self, get_future: Any, work: Any) -> Any:
        future = get_future(work)
        if work in self._post_of:
            self._post_of[future] = self._post_of[work]
            if self._in_backward():  # a communication hook of DDP
                self._wait_after_backward(self._post_of[work])
        return future

    def _wait_tensor(self, operator: Any, tensor: Any) -> Any:
        posts: list[int] = []
        with self._or_gap("wait_tensor"):
            posts = self._filling.pop(_storage_of(tensor), [])
        with contextlib.ExitStack() as waits:
            for post in posts:
                waits.enter_context(self._waiting(post))
            return self.patches.call_device_kernel(operator, (tensor,), {})

    def _count_step(self, optimizer: Any, *_: Any) -> None:
        count = self._steps.count(optimizer)
        if self._log is not None and count > self._step:
            self._step = count
            self._log.write("step", count=self._step)

    # The end of the process

    def end(self, error: BaseException | None = None) -> None:
        if self._log is not None:
            self._log.end(error)

    def _excepthook(self, hook: Any, kind: Any, error: BaseException, traceback: Any) -> None:
        self.end(error)
        hook(kind, error, traceback)

    def exit_at_once(self, leave: Any, status: int) -> None:
        if self._log is not None:
            self._log.end(_failure(status), self._log.here())
        leave(status)

    def note_exit(self, leave: Any, *args: Any, **kwargs: Any) -> None:
        """Python tells atexit no status, and a launcher may hide it."""
        if self._log is not None and threading.current_thread() is threading.main_thread():
            with self._or_gap("an exit"):
                failure = _failure(args[0] if args else kwargs.get("code"))
                outermost = sys._getframe()
                while outermost.f_back is not None:
                    outermost = outermost.f_back
                self._exit = None if failure is None else (failure, self._log.here(), outermost)
        leave(*args, **kwargs)

    def at_exit(self) -> None:
        # If the program ran to its end, it caught the SystemExit.
        if self._log is not None and self._exit is not None and not _returned(self._exit[2]):
            self._log.end(*self._exit[:2])
        self.end()

    def run_process(self, run: Any, process: Any) -> None:
        """A child of multiprocessing reaches neither sys.excepthook nor, if forked, atexit."""
        try:
            run(process)
        except SystemExit as stop:
            self.end(stop.__context__ or stop if stop.code else None)
            raise
        except BaseException as error:
            self.end(error)
            raise
        self.end()


def install(c10d: Any, folder: str) -> None:
    if os.path.isdir(folder):
        hook_process(Recorder(c10d, folder), c10d)


def hook_process(recorder: Recorder, c10d: Any) -> None:
    import multiprocessing.process

    atexit.register(recorder.at_exit)  # early, so that it runs after the script's own handlers
    wrap(os, "_exit", recorder.exit_at_once)
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(owner, name):
            wrap(owner, name, recorder.note_exit)
    recorder.patches.function(c10d, "init_process_group", recorder.init_process_group)
    recorder.patches.function(c10d, "_new_process_group_helper", recorder.new_group)
    recorder.patches.function(c10d, "batch_isend_irecv", recorder.batch)
    wrap(multiprocessing.process.BaseProcess, "run", recorder.run_process)
