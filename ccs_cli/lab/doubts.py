"""Mistakes that readings betray: other patterns, another order of them, or a transposed array."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccs_cli.container.header import ORDERINGS
from ccs_cli.errors import ModelError
from ccs_cli.lab.readings import Analysis, unforetold
from ccs_cli.lab.rig import transform_rig
from ccs_cli.operators.arrays import Sides, from_cells, to_cells
from ccs_cli.operators.matrix import Matrix
from ccs_cli.operators.transform import Patterns

# Evidence is a logarithm of likelihoods. Chance gives the first to one in some hundred wrong matrices.
_SOME_EVIDENCE, _CLEAR_EVIDENCE, _PLENTY_OF_EVIDENCE = 5.0, 30.0, 500.0
_EVIDENCE_PER_READING = 0.12  # that another ordering must have; a scene's own traits can give it half as much
_FORETOLD, _FORETOLD_OF_FEW, _FEW = 0.85, 0.6, 256  # of a sparse scene; chance helps more with few readings
_MUCH_SMOOTHER = 0.7
_OVERRULE = "--no-check imports them all the same"


def is_transposed(as_given: Analysis, turned: Analysis) -> bool:
    """For as many blocks as rows."""
    return turned.evidence > as_given.evidence + _SOME_EVIDENCE


def _may_show_a_scene(analysis: Analysis) -> bool:
    """Patterns that could show a photograph clearly also give chance more to fit."""
    usual = analysis.usual_evidence
    by_chance = _SOME_EVIDENCE * (1 + min(usual / _PLENTY_OF_EVIDENCE, 1))
    return usual < _CLEAR_EVIDENCE or analysis.evidence > by_chance


def _check_matrix(matrix: Matrix, analyses: Sequence[Analysis]) -> None:
    if any(map(_may_show_a_scene, analyses)):
        return
    best = max(analyses, key=lambda each: each.strongest.std())
    y = best.strongest
    if y.std() and unforetold(matrix.values[best.weights > 0], y) > (_FORETOLD_OF_FEW if len(y) < _FEW else _FORETOLD):
        raise ModelError(
            "the readings show no scene under these patterns: they are of other patterns, are in another order, or "
            f"hold only noise; {_OVERRULE}"
        )


def _check_ordering(named: Patterns, shape: Sides, given: Analysis) -> None:
    groups, weights = len(given.y) // max(named.shown, 1), given.weights[:, None] * given.taken
    rigs = {name: transform_rig(replace(named, ordering=name), shape, groups) for name in ORDERINGS}
    misfits = {name: Analysis(rig, given.y, weights).as_photo.misfit for name, rig in rigs.items()}
    best, looked_at = min(misfits, key=misfits.__getitem__), np.count_nonzero(given.as_photo.directions.gains)
    if given.as_photo.misfit - misfits[best] > max(_EVIDENCE_PER_READING * looked_at, _CLEAR_EVIDENCE):
        raise ModelError(f"the readings fit --ordering {best} far better than {named.ordering}; {_OVERRULE}")


def check_patterns(matrix: Matrix | Patterns, shape: Sides, analyses: Sequence[Analysis]) -> None:
    """Raises if no frame can be of these patterns. Some frames may well be dark."""
    if isinstance(matrix, Matrix):
        _check_matrix(matrix, analyses)
    elif matrix.ordering:
        _check_ordering(matrix, shape, max(analyses, key=lambda each: each.strongest.std()))


def _seams(scene: np.ndarray, side: int) -> float:
    steps = scene[side::side] - scene[side - 1 : -1 : side], scene[:, side::side] - scene[:, side - 1 : -1 : side]
    return sum(float(np.nansum(np.abs(each))) for each in steps)


def are_blocks_transposed(scene: np.ndarray, side: int) -> bool:
    """By the linear image, in which the wrong order transposes every block."""
    scene = scene[: len(scene) - len(scene) % side, : scene.shape[1] - scene.shape[1] % side]
    cells = to_cells(scene, side)
    turned = from_cells(cells.reshape(-1, side, side).swapaxes(1, 2).reshape(cells.shape), side)
    return _seams(turned, side) < _MUCH_SMOOTHER * _seams(scene, side)
