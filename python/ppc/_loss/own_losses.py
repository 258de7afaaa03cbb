"""Reads a loss that is the end of a model's `forward`, and so comes with the code before it."""

from ppc._base.layers import OwnLoss
from ppc._loss.fakes import Setting
from ppc._loss.recipe import Recipe, read_recipe


def read_any_recipe(setting: Setting) -> Recipe:
    own = setting.layers[-1].loss_fn
    if not isinstance(own, OwnLoss):
        return read_recipe(setting)
    recipe = _read(setting, own)
    if recipe.obstacle is None or own.skips_data or not recipe.obstacle.is_doubt:
        return recipe
    # The obstacle may lie in code that only prepares the blocks' input, such as a loop on offsets.
    own.skips_data, keeps_sides_apart = True, own.keeps_sides_apart
    if (shortened := _read(setting, own)).obstacle is None:
        return shortened
    own.skips_data, own.keeps_sides_apart = False, keeps_sides_apart
    return recipe


def _read(setting: Setting, own: OwnLoss) -> Recipe:
    """A router's loss is no mean over anything, so it is weighed as the main loss is."""
    own.keeps_sides_apart = own.has_sides
    recipe = read_recipe(setting, own.outputs)
    if own.has_sides and any(each.results[0].tail for each in recipe.branches):
        own.keeps_sides_apart = False  # The main loss has no one weight.
        return read_recipe(setting, own.outputs)
    return recipe
