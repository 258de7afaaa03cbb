"""What one layer leaves for another is refused, wherever it is kept. What is only logged is not."""

import contextvars
import enum
import functools
import importlib
import itertools
import os
import random
import sys
import threading
import types
import warnings

import numpy as np
import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import Apply, X, Y, capture, error_of, linear
from torch import nn

FLAG = False


def in_dict():
    shared = {"on": False}

    def write():
        shared["on"] = True

    return write, lambda: shared["on"]


def by_update():
    shared = {}
    return lambda: shared.update(on=True), lambda: shared.get("on")


def in_global():
    global FLAG
    FLAG = False

    def write():
        global FLAG
        FLAG = True

    return write, lambda: FLAG


def in_closure():
    on = False

    def write():
        nonlocal on
        on = True

    return write, lambda: on


def in_attribute(make):
    def channel():
        owner = make()

        def write():
            owner.on = True

        return write, lambda: getattr(owner, "on", False)

    return channel


def behind_a_getter():
    state = functools.cache(types.SimpleNamespace)
    getter = functools.cache(lambda: state())

    def write():
        getter().on = True

    return write, lambda: getattr(getter(), "on", False)


def in_context_variable():
    variable = contextvars.ContextVar("on")
    return lambda: variable.set(True), lambda: variable.get(False)


def in_list():
    shared = [False]

    def write():
        shared[0] = True

    return write, lambda: shared[0]


def in_tensor():
    shared = torch.zeros((), dtype=torch.bool)
    return lambda: shared.fill_(True), lambda: bool(shared)


def run_once(layers):
    nn.Sequential(*layers)(X)


def writing(write):
    return Apply(lambda x: (write(), x)[1])


@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize(
    "channel",
    [
        in_dict,
        by_update,
        in_global,
        in_closure,
        in_list,
        in_tensor,
        behind_a_getter,
        in_context_variable,
        in_attribute(types.SimpleNamespace),
        in_attribute(threading.local),
        in_attribute(nn.Module),
        in_attribute(lambda: torch.zeros(1)),
        in_attribute(lambda: lambda: None),
        in_attribute(lambda: type("Shared", (), {})),
        in_attribute(lambda: type("Slotted", (), {"__slots__": ("on",)})()),
        in_attribute(lambda: types.ModuleType("settings")),
    ],
)
def test_a_flag_wherever_it_is_kept(channel, ran_before):
    write, read = channel()
    layers = [linear(), writing(write), Apply(lambda x: 2 * x if read() else x)]
    if ran_before:
        run_once(layers)
    error = error_of(capture, *layers)
    assert "layer `2` with the loss uses a value that was left by layer `1`" in str(error)
    assert "beside the output" in str(error)


class Mode(enum.Enum):
    PLAIN = 1
    DOUBLE = 2


VALUES = {
    "rows": (lambda x: x.shape[0], lambda x, rows: x.reshape(rows, -1)),
    "integer": (lambda x: 3, lambda x, n: x * n),
    "float": (lambda x: 0.5, lambda x, scale: x * scale),
    "string": (lambda x: "relu", lambda x, name: x.relu() if name == "relu" else x),
    "enum": (lambda x: Mode.DOUBLE, lambda x, mode: 2 * x if mode is Mode.DOUBLE else x),
    "constant": (lambda x: torch.tensor(2.0), lambda x, scale: x * scale),
    "activation": (lambda x: x, lambda x, skip: x + skip),
    "branch": (lambda x: x.detach().std(), lambda x, std: x / 2 if std > 9 else x),
    "number": (lambda x: x.detach().std(), lambda x, std: x * std.item()),
    "threshold": (lambda x: x.std().item(), lambda x, std: x / 2 if std > 9 else x),
    "truth": (lambda x: bool(x.std() > 9), lambda x, large: x / 2 if large else x),
    "gradient": (lambda x: False, lambda x, frozen: x + x.detach() if frozen else x + x),
}


@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize("kind", VALUES)
def test_a_value_of_every_kind(kind, ran_before):
    (compute, use), shared = VALUES[kind], types.SimpleNamespace()

    def write(x):
        shared.value = compute(x)
        return x

    layers = [linear(), Apply(write), Apply(lambda x: use(x, shared.value)), linear()]
    if ran_before:
        run_once(layers)
    assert "`2` uses a value that was left by layer `1` in `value`" in str(
        error_of(capture, *layers)
    )


def test_a_later_layer_that_leaves_a_value_for_the_next_microbatch():
    write, read = in_dict()
    error = error_of(capture, lambda x: 2 * x if read() else x, linear(), writing(write))
    assert "layer `0` uses a value that was left by layer `2` in `on`" in str(error)
    assert not read()


def test_a_counter_that_matters_only_after_many_steps():
    shared = {"calls": 0}

    def count(x):
        shared["calls"] += 1
        return 2 * x if shared["calls"] > 5000 else x

    assert capture(count, linear()) and shared == {"calls": 0}
    assert "in `calls`" in str(error_of(capture, count, linear(), count, linear()))


def after_a_warm_up():
    calls = 0

    def is_due():
        nonlocal calls
        calls += 1
        return calls > 1000

    return is_due


def every_second_call():
    steps = itertools.count()
    return lambda: next(steps) % 2 == 1


@pytest.mark.parametrize(
    "make", [after_a_warm_up, every_second_call, lambda: lambda: random.random() < 0.01]
)
def test_a_flag_that_is_set_only_in_some_steps(make):
    (write, read), is_due = in_dict(), make()
    sometimes = writing(lambda: is_due() and write())
    error = error_of(capture, linear(), sometimes, lambda x: 2 * x if read() else x)
    assert "uses a value that was left by layer `1` in `on`" in str(error)
    assert not read()


class Flagging(nn.Linear):
    def forward(self, x):
        self.ran = True
        return super().forward(x)


def test_the_loss_and_its_metrics_as_readers():
    layers = [Flagging(16, 16) for _ in range(3)]

    def loss_fn(output, y):
        return F.mse_loss(output, y) * (1 + hasattr(layers[1], "ran"))

    def with_metrics(output, y):
        return F.mse_loss(output, y), {"ran": float(hasattr(layers[1], "ran"))}

    assert capture(*layers)
    for reader in (loss_fn, with_metrics):
        assert "left by layer `1` in `ran`" in str(error_of(capture, *layers, loss_fn=reader))


def test_an_attribute_of_a_tensor():
    def mark(x):
        x = x + 1
        x.scale = 2
        return x

    def read(x):
        return x * getattr(x, "scale", 1)

    error = error_of(capture, linear(), mark, nn.Identity(), read)
    assert "left by layer `1` in the attribute `scale`" in str(error)
    assert "attribute `scale`" in str(error_of(capture, linear(), mark, lambda x: x * x.scale))
    assert capture(linear(), mark, linear(), read)


def test_a_value_that_the_reader_takes_into_its_own_state():
    shared, late = {"std": torch.ones(())}, {"scale": torch.ones(())}

    def write(x):
        shared["std"] = x.detach().std()
        return x

    def read(x):
        x, late["scale"] = x * late["scale"], shared["std"]
        return x

    assert "layer `1` in `std`" in str(error_of(capture, linear(), write, read))


def test_a_value_that_only_the_backward_pass_reads():
    write, read = in_dict()

    def hooked(x):
        x = x + 1
        x.register_hook(lambda gradient: -gradient if read() else gradient)
        return x

    assert "layer `2` in `on`" in str(error_of(capture, linear(), hooked, writing(write)))


def test_a_flag_on_a_path_for_other_sizes():
    write, read = in_dict()
    layers = [lambda x: (x.shape[0] == 1 and write(), x)[1], lambda x: -x if read() else x]
    assert "layer `1` in `on`" in str(error_of(capture, linear(), *layers))


def test_a_flag_that_matters_only_in_eval_mode():
    write, read = in_dict()
    reader = Apply(lambda x: x if reader.training or read() else -x)
    fault = capture(linear(), writing(write), reader).eval_fault
    assert "in eval mode" in fault.message and "left by layer `1` in `on`" in fault.message


def test_an_array_and_the_environment(monkeypatch):
    array = np.zeros(2)
    monkeypatch.setenv("LAYER_SCALE", "1")

    def write(x):
        array[1] = 2
        os.environ["LAYER_SCALE"] = "2"
        return x

    for read in (lambda x: x * (1 + array.sum()), lambda x: x * int(os.environ["LAYER_SCALE"])):
        assert "left by layer `1`" in str(error_of(capture, linear(), write, read))
        assert not array.any() and os.environ["LAYER_SCALE"] == "1"


def test_a_module_that_the_layers_import_when_they_run(tmp_path, monkeypatch):
    (tmp_path / "late_state.py").write_text("on = False")
    monkeypatch.syspath_prepend(tmp_path)

    def write(x):
        import late_state

        late_state.on = True
        return x

    def read(x):
        from late_state import on

        return 2 * x if on else x

    try:
        assert "layer `1` in `on`" in str(error_of(capture, linear(), write, read))
    finally:
        del sys.modules["late_state"]


def test_what_an_import_registers_stays(tmp_path, monkeypatch):
    registry = types.ModuleType("late_registry")
    registry.scales = {}
    monkeypatch.setitem(sys.modules, "late_registry", registry)
    (tmp_path / "plugin.py").write_text("import late_registry\nlate_registry.scales['a'] = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def scale(x):
        importlib.import_module("plugin")
        return x * registry.scales["a"]

    try:
        assert capture(linear(), scale, linear(), scale) and registry.scales == {"a": 2}
    finally:
        del sys.modules["plugin"]


def test_logs_and_warnings():
    log = {"calls": 0, "total": 0.0, "warned": False, "names": []}
    history = torch.zeros(100)

    def watch(x):
        log["calls"] += 1
        log["total"] += x.detach().mean()
        log["names"].append("watch")
        history[log["calls"]] = x.detach().std()
        assert log["total"].isfinite()
        if log["total"] > 100 or log["calls"] % 50 == 0:
            print(log["total"].item())
        if not log["warned"]:
            log["warned"] = True
            warnings.warn("once", stacklevel=1)
        return x if x.any() else -x

    assert capture(linear(), watch, linear(), watch)
    assert log == {"calls": 0, "total": 0.0, "warned": False, "names": []} and not history.any()


def test_a_setting_that_a_layer_restores_or_sets_for_itself():
    settings = types.SimpleNamespace(scale=1.0, current=None)

    def restoring(x):
        old, settings.scale = settings.scale, 2.0
        x = x * settings.scale
        settings.scale = old
        return x

    def setting(value):
        return lambda x: (setattr(settings, "current", value), x * settings.current)[1]

    assert capture(linear(), restoring, setting(2), setting(3), lambda x: x * settings.scale)


@pytest.mark.parametrize("ran_before", [False, True])
def test_a_table_that_grows_and_a_number_that_is_worked_out_once(ran_before):
    cache = types.SimpleNamespace(length=0, table=None, numbers={})

    def add(x, base=10.0):
        if x.shape[1] > cache.length:
            cache.length, cache.table = x.shape[1], torch.arange(x.shape[1]) / base
        if "scale" not in cache.numbers:
            cache.numbers["scale"] = 0.25
        return (x + cache.table[: x.shape[1]]) * cache.numbers["scale"]

    layers = [linear(), Apply(add), nn.Linear(16, 8), Apply(add), nn.Linear(8, 16)]
    if ran_before:
        run_once(layers)
    assert capture(*layers)
    if not ran_before:
        other = functools.partial(add, base=100.0)
        assert "left by layer" in str(error_of(capture, linear(), add, other))


def large_mask(scale=1):
    return torch.ones(2048, 2048).tril() * scale


@pytest.mark.parametrize(
    "build",
    [
        large_mask,
        lambda: large_mask()[1:].T,
        lambda: torch.outer(torch.arange(16384), torch.arange(128) / 128).cos(),
        lambda: torch.from_numpy(np.ones((2048, 1024))).float(),
    ],
)
def test_a_large_table_that_each_layer_builds_when_it_is_missing(build):
    def using(make):
        def use(x):
            if "table" not in shared:
                shared["table"] = make(x)
            return x @ shared["table"][:16, :16]

        return use

    shared, same = {}, using(lambda x: build())
    assert capture(linear(), same, linear(), same)
    assert "in `table`" in str(error_of(capture, linear(), same, using(lambda x: 2 * build())))
    for scale in (lambda x: x.detach().std(), lambda x: x.std().item(), lambda x: torch.rand(())):
        use = using(lambda x, scale=scale: build() * scale(x))
        assert "in `table`" in str(error_of(capture, linear(), use, linear(), use))


@pytest.mark.parametrize("registered", [False, True])
def test_an_assignment_to_the_data_of_a_tensor(registered):
    shared = nn.Module()
    shared.register_buffer("scale", torch.ones(()))

    def write(x):
        shared.scale.data = x.detach().std()
        return x

    writer, reader = Apply(write), Apply(lambda x: x * shared.scale)
    if registered:
        writer.shared = reader.shared = shared
    assert capture(linear(), writer, linear())
    assert "left by layer `1` in `scale`" in str(error_of(capture, linear(), writer, reader))
    assert shared.scale.item() == 1 and "__setattr__" not in vars(torch.Tensor)


def test_data_of_another_type_for_a_tensor_outside_the_modules():
    last = torch.ones(())
    error = error_of(capture, linear(), lambda x: (setattr(last, "data", x.detach()), x)[1])
    assert "assign the new tensor to an attribute" in str(error) and last.item() == 1


def test_what_another_thread_does_meanwhile_stays():
    progress, asked, done = {"batches": 0}, threading.Event(), threading.Event()

    def load():
        asked.wait(60)
        progress["batches"] += 1
        done.set()

    def layer(x):
        asked.set()
        assert done.wait(60) and progress["batches"] == 1
        return x

    thread = threading.Thread(target=load)
    thread.start()
    assert capture(linear(), layer) and progress == {"batches": 1}
    thread.join()


def test_layers_that_share_only_constants_train_as_one_process():
    config = {"scale": 2.0}
    layers = nn.Sequential(linear(), *(Apply(lambda x: x * config["scale"]) for _ in range(2)))
    plan = ppc.compile(capture(*layers), world_size=1, micro=32)
    with ppc.Pipeline(plan, layers, F.mse_loss) as pipe:
        torch.testing.assert_close(pipe.train_step(X, Y), F.mse_loss(4 * layers[0](X), Y))
