"""What `ppc run` refuses before it starts a rank."""

import pytest
from conftest import BIN
from models import chain


@pytest.mark.skipif(not (BIN / "ppc-run").exists(), reason="needs the executor")
def test_the_timeline_never_replaces_the_plan(ppc):
    ppc.run("compile", ppc.write("model.txtpb", chain()))
    plan = (ppc.folder / "plan.pb").read_bytes()
    (ppc.folder / "link.json").symlink_to("plan.pb")
    for name in ("plan.pb", "link.json"):
        (error,) = ppc.errors("run", "plan.pb", "--nproc", 2, "--trace", name, status=2)
        assert "would be lost" in error["message"]
    assert (ppc.folder / "plan.pb").read_bytes() == plan
