"""The conventions by which laboratories show patterns and save readings, and the choice among them.

The readings are taken as the user described them, unless another convention clearly has more
structure. That one is then taken with a notice, or refused if it contradicts what the user stated.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import ORDERINGS
from ccs_cli.errors import ModelError
from ccs_cli.lab.arranging import MISSING, Layout, Places, layouts, table_layouts
from ccs_cli.lab.corrections import Corrected, corrected
from ccs_cli.lab.exporting import off_and_on
from ccs_cli.lab.rig import PairedRig, Rig, TransformRig, matrix_rig
from ccs_cli.lab.structure import CHANCE, NO_STRUCTURE, TRIALS, Excerpt, Structure, starts_bright
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.matrix import Matrix
from ccs_cli.operators.transform import ON_OFF, PAIRS, SIGNED, Patterns

# The constants of this file were chosen with tests/simulation.py.

# The end of each refusal that rests on what the readings show.
OVERRULE = "--no-check imports them all the same"
# Under Walsh patterns of 0 and 1 the readings lie around half of the first, and under signed ones
# around 0. The two are told apart midway, as a share of the first reading.
_LIT_SHARE = 0.25
# Readings count as all of one sign if their sum is this share of the sum of their sizes.
_ONE_SIGN = 0.8
# AC coupling takes the readings' mean away. It is suspected below this share of their median.
_AC_MEAN = 0.3
# A mean below this share of the readings' spread was subtracted, to the precision of float64.
_SUBTRACTED = 1e-11
# Signed readings have a mean of 0 too if the first pixel is black. That is taken to be the cause if
# over this share of all pixels are black.
_FEW_PIXELS = 0.05
# A pixel is black below this share of the brightest.
_BLACK = 1e-6
# Pairs or phase steps are suspected if their totals vary this much less than chance would have it.
_STEADY_TOTALS = 0.5
# That needs at least so many groups.
_FEWEST_GROUPS = 16
# It is judged on all groups, and also on the first so many, in which the scene outweighs noise.
_FIRST_GROUPS = 64
# Under pairs, the second Walsh reading is dark. It lies at least this far below the median, as a
# share of how far the first lies above.
_DARK_COMPLEMENT = 0.9
# With fewer readings, every order draws a few coarse squares, and which is calmest is luck.
_FEWEST_TO_CHALLENGE = 32
# Another order may only move the pixels about, and a few bright ones can look calmer so by luck.
# So the structure under a stated option counts double, up to this much more, in nats per pixel.
_HEAD_START = 0.15


class Way(NamedTuple):
    """One way in which the patterns may have been shown."""

    patterns: Matrix | Patterns | None  # None for a model's
    counts: range  # the numbers of readings that a block may have
    group: int  # as in a Rig
    rig: Callable[[int], Rig]  # for so many readings
    named: Patterns | None = None  # the same `patterns`, if they are gsm, Walsh or Fourier ones
    notices: tuple[str, ...] = ()  # how this differs from what the user left unsaid
    contradiction: str = ""  # the option that fits it, if the user stated another

    @property
    def is_signed(self) -> bool:
        """Whether these are named patterns of ±1, which may also be shown as 0 and 1."""
        return self.named is not None and self.named.shown == SIGNED


def way_of_rig(patterns: Matrix | None, rig: Rig) -> Way:
    """The way of patterns whose number is fixed, so that one rig serves."""
    return Way(patterns, range(len(rig.sums), len(rig.sums) + 1), rig.group, lambda count: rig)


def _variant(way: Way, of: Way, notice: str, option: str, is_stated: bool) -> Way:
    """Marks `way` as differing from `of` in one `option`, which the user may have stated."""
    notices = *of.notices, f"{notice}, as with {option}"
    return way._replace(notices=notices, contradiction=option if is_stated else of.contradiction)


def _forgotten_pairs(in_pairs: Way, of: Way) -> Way:
    """Marks `in_pairs` as the variant of `of` for a user who forgot --pairs."""
    notice = "each pattern was taken to be followed by its complement"
    return _variant(in_pairs, of, notice, "--pairs", is_stated=False)


def matrix_ways(matrix: Matrix, pairs: bool) -> list[Way]:
    """The ways to show a user's or a seeded matrix, the stated one first."""
    rig = matrix_rig(matrix)
    single = way_of_rig(matrix, rig)
    in_pairs = way_of_rig(matrix, PairedRig(rig, *off_and_on(matrix.values)))
    return [in_pairs] if pairs else [single, _forgotten_pairs(in_pairs, single)]


def _named_way(named: Patterns, scene: Sides) -> Way:
    """The way of named patterns. Without a ratio, any number of whole groups will do."""
    group = max(named.shown, 1)
    most = group * named.groups_at(scene, named.ratio or Fraction(1))
    counts = range(most if named.ratio else group, most + 1, group)
    return Way(named, counts, group, lambda n: TransformRig(named, scene, n // group), named)


def named_ways(named: Patterns, scene: Sides, has_ordering: bool, has_phases: bool) -> list[Way]:
    """The ways to show named patterns, the stated one first.

    `has_ordering` and `has_phases` say whether the user stated those.
    """
    stated = _named_way(named, scene)
    if named.kind == "fourier":
        steps = 3 if named.shown == 4 else 4
        way = _named_way(replace(named, shown=steps), scene)
        notice = f"the fringes were taken to come in {steps} steps"
        return [stated, _variant(way, stated, notice, f"--phases {steps}", has_phases)]
    if named.shown == PAIRS:
        other = _named_way(replace(named, shown=SIGNED), scene)
        other = _variant(other, stated, "the patterns came singly", "no --pairs", is_stated=True)
    else:
        other = _forgotten_pairs(_named_way(named.in_pairs(), scene), stated)
    ways = [stated, other]
    for name, shown in product(ORDERINGS if named.ordering else (), (stated, other)):
        if name != named.ordering:
            way = _named_way(replace(shown.named or named, ordering=name), scene)
            notice = f"the patterns were taken to be in {name} order"
            ways.append(_variant(way, shown, notice, f"--ordering {name}", has_ordering))
    return ways


def _are_on_off(y: np.ndarray) -> bool:
    """Whether readings hold the mean light, as under patterns of 0 and 1 but not signed ones."""
    first, others = np.nansum(y[..., 0]), np.nansum(y[..., 1:], (0, 1))
    taken = np.count_nonzero(~np.isnan(y[..., 1:]).all((0, 1)))
    is_bright = abs(others.sum()) > _LIT_SHARE * abs(first) * taken
    return bool(is_bright and abs(others.sum()) > _ONE_SIGN * np.abs(others).sum())


class Convention:
    """A way to show the patterns with a layout of the readings: all it takes to draw a picture."""

    def __init__(self, way: Way, layout: Layout, places: Places) -> None:
        self.way, self.layout, self.places = way, layout, places
        self.y = layout.y
        # Conventions that differ only in the order of the patterns have the same grouping.
        self.grouping = way.group, layout.words
        self.notices = [*way.notices, *[layout.words] * layout.is_unusual]

    @property
    def is_short(self) -> bool:
        """Whether it fits only if one reading was lost."""
        return bool(self.layout.indices[0, 0, -1] == MISSING)

    @cached_property
    def excerpt(self) -> Excerpt:
        return Excerpt(self.way.rig(self.y.shape[2]), self.places, self.y)

    def structure(self, y: np.ndarray, trials: int = TRIALS) -> Structure:
        """The mean structure of the excerpt's frames, in readings `y` that may be corrected."""
        value, sigma = self.excerpt.structure(self.excerpt.of(y), trials)
        return Structure(value.mean(), sigma.mean())

    def as_on_off(self) -> "Convention":
        """The same, for Walsh patterns that were shown as 0 and 1."""
        assert self.way.named
        lit = _named_way(replace(self.way.named, shown=ON_OFF), self.places.shape)
        way = self.way._replace(patterns=lit.named, named=lit.named, rig=lit.rig)
        return Convention(way, self.layout, self.places)

    def is_ac_coupled(self) -> bool:
        """Whether readings that pass for signed ones are those of 0 and 1 without their mean.

        The mean of signed readings is the scene's first pixel, so this makes that pixel black.
        """
        if not self.way.is_signed:
            return False
        excerpt, y = self.excerpt, self.excerpt.of(self.y)
        mean, offset = abs(np.nanmean(y)), np.nanmedian(y)
        if mean < _SUBTRACTED * np.nanstd(y):  # that is no chance, unless much of the scene is 0
            pixels = np.abs(excerpt.pictures(y))
            return bool(np.nanquantile(pixels, _FEW_PIXELS) > _BLACK * np.nanmax(pixels))
        if not mean < _AC_MEAN * abs(offset):
            return False
        gain = excerpt.roughness(y) - excerpt.roughness(y - offset)
        return bool(gain.mean() * excerpt.freedom > CHANCE)


# A convention, and the readings as it arranges and corrects them.
Attempt = tuple[Convention, Corrected]


def _has_steady_totals(y: np.ndarray, group: int) -> bool:
    """Whether groups of so many readings add up alike, as pairs and phase steps do."""
    # The first two groups are left out, since flat patterns would outweigh all others.
    groups = y.reshape(*y.shape[:2], -1, group)[:, :, 2:]
    if group == 1 or groups.shape[2] < _FEWEST_GROUPS or not _are_on_off(y[..., group:]):
        return False
    totals, differences = groups @ np.ones(group), groups[..., 0] - groups[..., 1]
    steps = np.nan_to_num(np.abs(np.diff([totals, differences])))
    # A photograph shows in the first groups despite spikes, and a grating in the sums of squares.
    sizes = steps[..., :_FIRST_GROUPS].sum((1, 2, 3)), np.sqrt(np.square(steps).sum((1, 2, 3)))
    # Few groups are likelier to give a low ratio by chance, so they must meet a lower limit. The
    # logarithm of the ratio varies as one over the root of their number.
    max_ratio = _STEADY_TOTALS ** math.sqrt(max(_FIRST_GROUPS / groups.shape[2], 1))
    return any(of_totals < max_ratio * of_differences for of_totals, of_differences in sizes)


def _layouts_of(given: np.ndarray, way: Way, places: Places) -> list[Layout]:
    """The layouts that fit a way. An array in the shape of a Walsh pattern may be a table too."""
    found, named = layouts(given, places, way.counts, way.group), way.named
    may_be_table = way.is_signed and not way.notices and len(places.blocks) == 1
    if may_be_table and named and named.ordering and given.shape == named.cell(places.shape):
        order = named.operator(places.shape, given.size).places[: way.counts[-1]]
        found += table_layouts(given, order)
    return [*found[:1], *(layout._replace(is_unusual=True) for layout in found[1:])]


def conventions(given: np.ndarray, ways: list[Way], places: Places) -> Iterator[Convention]:
    """Every convention that fits the shape of the user's array, the likeliest first."""
    for way in ways:
        for layout in _layouts_of(given, way, places):
            convention = Convention(way, layout, places)
            is_on_off = way.is_signed and _are_on_off(convention.y)
            yield convention.as_on_off() if is_on_off else convention


def _shortlist(
    found: list[Convention], stated: Convention | None
) -> tuple[Convention | None, list[Convention]]:
    """The convention to take unless another is clearly better, and the others worth drawing.

    Two tests need no picture: a flat pattern reads most, and groups add up alike. Only the
    conventions under which the readings pass them best are kept.
    """
    found = [each for each in found if not each.is_short or not stated or stated.is_short]
    obeyed: dict[tuple[int, str], tuple[bool, bool]] = {}
    for each in found:
        if each.grouping not in obeyed:
            is_bright = bool(each.way.named) and starts_bright(each.y)
            obeyed[each.grouping] = is_bright, _has_steady_totals(each.y, each.way.group)
    is_bright, is_steady = max(obeyed.values(), default=(False, False))
    best = [each for each in found if obeyed[each.grouping] == (is_bright, is_steady)]
    favourite = best[0] if is_steady or (stated and is_bright) else stated
    # In these orders, a scene that is half dark has steady totals without any pairs.
    if stated and stated.way.named and stated.way.named.ordering in ("sequency", "natural"):
        favourite = stated
    if favourite and not is_steady:  # then nothing speaks for groups that the user did not state
        excess = np.nansum(favourite.y - np.nanmedian(favourite.y), (0, 1))
        singly = favourite.way.group == 1 or -excess[1] < _DARK_COMPLEMENT * excess[0]
        kept = {favourite.grouping} | {key for key in obeyed if singly and key[0] == 1}
        best = [each for each in best if each.grouping in kept]
    if stated in best and is_steady:  # a grating's readings add up alike in other layouts too
        as_stated = [each for each in best if each.grouping == stated.grouping]
        # Other sizes of group stay, since three phase steps can add up alike in fours too.
        best = as_stated + [each for each in best if each.way.group != stated.way.group]
    # Groups can add up alike by chance, as under the gsm patterns of a small and symmetric scene.
    if stated and is_steady and stated not in best and obeyed[stated.grouping][0] == is_bright:
        best.append(stated)
    return favourite, [each for each in best if each is not favourite]


def choose(
    found: list[Convention],
    check: bool,
    steady: bool,
    sigmas_of: Callable[[Convention], np.ndarray | float],
) -> Attempt | None:
    """The convention to take, with its readings corrected if `steady`; None if none will do.

    `sigmas_of` gives the stated noise as a convention arranges it. Without `check`, nothing that
    the user did not describe is considered.
    """

    def attempt(convention: Convention) -> Attempt:
        if not steady:
            return convention, Corrected(convention.y)
        if check and convention.is_ac_coupled():
            convention = convention.as_on_off()
            convention.notices.append("the readings' mean is 0, so the detector seems AC-coupled")
        return convention, corrected(convention.excerpt, convention.y, sigmas_of(convention))

    # Every way but the stated one has a notice.
    stated = found[0] if found and not found[0].way.notices else None
    favourite, rivals = _shortlist(found, stated) if check else (stated, [])
    chosen = attempt(favourite) if favourite else None
    if rivals and (not chosen or chosen[0].excerpt.freedom >= _FEWEST_TO_CHALLENGE):
        entrants = [(each, Corrected(each.y)) for each in rivals] + ([chosen] if chosen else [])
        leader, _ = max(entrants, key=lambda each: each[0].structure(each[1].y, trials=1).value)
        if leader in rivals:
            # A fault of the sensor may look like structure, so both are judged after correction.
            challenger = attempt(leader)
            to_beat = chosen[0].structure(chosen[1].y) if chosen else NO_STRUCTURE
            if leader.way.contradiction:
                head_start = to_beat.value.clip(0, _HEAD_START)
                to_beat = to_beat._replace(value=to_beat.value + head_start)
            if challenger[0].structure(challenger[1].y).beats(to_beat):
                chosen = challenger
    if chosen and chosen[0].way.contradiction:
        better = f"the readings fit {chosen[0].way.contradiction} far better than what was stated"
        raise ModelError(f"{better}; {OVERRULE}")
    return None if not chosen or (chosen[0].is_short and chosen[1].lost is None) else chosen
