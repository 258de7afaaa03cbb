"""Notes where the script tests a stand-in for being finite, and in the second pass overflows.

The overflow starts in one rank's own arithmetic, and spreads as a real one would. So a check of
reduced gradients sees it on all ranks, and a check of a rank's own loss sees it on that rank alone.
"""

from types import CodeType

from _ppc_log import telling_frames

from _ppc_dry import facts, hub, progress
from _ppc_dry.hollow import places

_SETTING = hub.settings()["overflow"]
is_second_pass = _SETTING is not None
_phases = list(_SETTING["phases"]) if _SETTING else []
_told: set[tuple[str, tuple[tuple[CodeType, int], ...]]] = set()
_has_struck = False
_was_seen = False
_forwards = 0  # that have ended since it struck


def strikes() -> bool:
    """Whether the arithmetic that this rank is doing now overflows."""
    global _has_struck
    if not _phases or progress.rank != _SETTING["rank"] or progress.steps_done < _phases[0]["step"]:
        return False
    is_due: bool = _phases[0]["backward"] == progress.in_backward()
    _has_struck |= is_due
    return is_due


def note_test(overflowed: bool) -> None:
    global _was_seen
    if places.is_called_by_ppc():
        return
    _was_seen |= overflowed and _has_struck
    stack = facts.stack()
    op = "overflow_seen" if overflowed else "finite_test"
    if (key := (op, tuple((frame.f_code, line) for frame, line in stack))) in _told:
        return
    _told.add(key)
    fields = {"frames": telling_frames(stack), "step": progress.steps_at_forward}
    hub.tell(op, **fields, backward=False)
    # A test of the loss may keep an overflow in the forward from ever coming this far.
    if not overflowed and (progress.has_run_backward or progress.in_backward()):
        hub.tell(op, **fields, backward=True)


def end_phase(has_stepped: bool) -> None:
    """An overflow lasts for a whole step, of which only the last microbatch may communicate.

    It ends after as many forwards too, so that a loop which tries the step again gets on.
    """
    global _has_struck, _was_seen, _forwards
    _forwards += _has_struck and not has_stepped
    if _has_struck and (has_stepped or (_was_seen and _forwards >= _SETTING["step_forwards"])):
        del _phases[0]
        _has_struck, _was_seen, _forwards = False, False, 0
