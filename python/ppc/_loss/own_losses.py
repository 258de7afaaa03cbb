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
    """Auxiliary losses that are no means of their own are weighed as the main loss is."""
    own.keeps_sides_apart = False
    if own.has_sides:
        whole = read_recipe(setting, own.outputs, looks_into_layers=False)
        if whole.obstacle is None:
            return whole
        own.keeps_sides_apart = True
        main = read_recipe(setting, own.outputs)
        if not any(each.results[0].tail for each in main.branches):
            return main
        own.keeps_sides_apart = False
    return read_recipe(setting, own.outputs)
