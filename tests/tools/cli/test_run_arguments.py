"""What `ppc run` refuses before it starts a rank."""

import pytest
from conftest import BIN
from models import chain

pytestmark = pytest.mark.skipif(not (BIN / "ppc-run").exists(), reason="needs the executor")


def test_the_timeline_never_replaces_the_plan(ppc):
    ppc.run("compile", ppc.write("model.txtpb", chain()))
    plan = (ppc.folder / "plan.pb").read_bytes()
    (ppc.folder / "link.json").symlink_to("plan.pb")
    for name in ("plan.pb", "link.json"):
        (error,) = ppc.errors("run", "plan.pb", "--nproc", 2, "--trace", name, status=2)
        assert "would be lost" in error["message"]
    assert (ppc.folder / "plan.pb").read_bytes() == plan


def test_a_count_is_written_in_digits(ppc):
    (error,) = ppc.errors("run", "plan.pb", "--steps", "1k", status=2)
    assert "1k is not a whole number from 1 to 10000000" in error["message"]


def test_a_mistyped_option_is_named_with_the_nearest(ppc):
    (error,) = ppc.errors("run", "plan.pb", "--stesp=2", status=2)
    assert "--stesp" in error["message"]
    assert error["help"] == "did you mean `--steps`? Otherwise see `ppc run --help`"
