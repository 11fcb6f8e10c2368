"""Reading the stacks of a TIFF file from its description: ImageJ's, OME's or tifffile's.

tifffile's own `series` is not used, because it opens other files that a description names, and
trusts the sizes that it declares.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tifffile

from ccs_cli.images.formats.streams import damage_error
from ccs_cli.images.formats.tiff_frame import DESCRIPTION_ERRORS, Frame, shaped_description
from ccs_cli.images.stack import RESOLUTIONS, Stack, scale_from

_IMAGEJ_AXES = {"T": "frames", "Z": "slices", "C": "channels"}  # ImageJ's key for each length
_MISMATCH_NOTICE = (
    "its description of the stack does not fit its pages, which are kept as loose pages"
)


def _unitless_resolution(directory: Any) -> dict[str, float]:
    """Returns the pixels per unit of a directory that leaves the unit to its description."""
    if directory.resolutionunit != tifffile.RESUNIT.NONE or directory.resolution == (1, 1):
        return {}
    return dict(zip(RESOLUTIONS, map(float, directory.resolution), strict=True))


def _make_stack(style: str, lengths: dict[str, int], description: dict[str, Any]) -> Stack:
    """Makes a stack of the axes whose length is not 1."""
    kept = {axis: length for axis, length in lengths.items() if length != 1}
    return Stack(style, "".join(kept), tuple(kept.values()), scale_from(description))


def _imagej_stack(description: dict[str, Any], first: Any, frame_count: int) -> Stack:
    """Reads ImageJ's description, which is in the file's `first` directory."""
    fastest_first = description.get("order", "czt").replace("default", "czt").upper()
    lengths = {axis: description.get(_IMAGEJ_AXES[axis], 1) for axis in reversed(fastest_first)}
    if first.samplesperpixel == lengths["C"] and math.prod(lengths.values()) != frame_count:
        lengths["C"] = 1  # the channels are the colours within a frame
    if math.prod(lengths.values()) == 1 and frame_count > 1:
        lengths["Z"] = description.get("images", 1)  # ImageJ shows a stack without axes as slices
    return _make_stack("imagej", lengths, description | _unitless_resolution(first))


def _as_list(elements: Any) -> list[dict[str, Any]]:
    """Lists XML elements, for which `xml2dict` gives a list only if there are several."""
    return elements if isinstance(elements, list) else [elements] if elements else []


def _ome_stack(pixels: dict[str, Any], first: Any, start: int) -> Stack:
    """Reads OME's element `Pixels`, for the stack whose `first` directory is frame `start`."""
    fastest_first = pixels["DimensionOrder"].removeprefix("XY")
    lengths = {axis: pixels[f"Size{axis}"] for axis in reversed(fastest_first)}
    lengths["C"] //= first.samplesperpixel
    for entry in _as_list(pixels.get("TiffData")):
        position = [entry.get(f"First{axis}", 0) for axis in lengths]
        if start + np.ravel_multi_index(position, tuple(lengths.values())) != entry.get("IFD", 0):
            raise ValueError("the pages are not in the order of the axes")
    return _make_stack("ome", lengths, pixels)


def _shaped_stack(description: dict[str, Any], first: Any) -> Stack:
    """Reads tifffile's description of the array whose `first` directory this is."""
    shape = tuple(description["shape"])
    scale = scale_from(description | _unitless_resolution(first))
    depth = len(shape) - len(first.shape)  # the number of axes beyond those of one frame
    if shape[depth:] != first.shape:
        return Stack("shaped", "", (), scale)
    return Stack("shaped", description.get("axes", "Q" * depth)[:depth], shape[:depth], scale)


def _described_stacks(file: Any, frames: Sequence[Frame], complete: bool) -> list[Stack]:
    """Reads the stacks of frames that a file describes, in their order."""
    first = file.pages.first
    if file.imagej_metadata and not first.is_ome:
        return [_imagej_stack(file.imagej_metadata, first, len(frames))]
    ome_images = []
    if first.is_ome:
        ome_images = _as_list(tifffile.xml2dict(first.description)["OME"]["Image"])
    stacks: list[Stack] = []
    start = 0
    while start < len(frames):
        directory = frames[start].directory if start else first
        if first.is_ome:
            stacks.append(_ome_stack(ome_images[len(stacks)]["Pixels"], directory, start))
        elif description := shaped_description(directory):
            stacks.append(_shaped_stack(description, directory))
        else:
            break
        start += max(stacks[-1].page_count, 1)
    if complete and len(stacks) < len(ome_images):
        raise ValueError("some of the series lie in other files")
    return stacks


def _says_nothing(stack: Stack) -> bool:
    """Whether a stack has no named axes and no scale, as tifffile describes any plain array."""
    return stack.axes in ("", "Q", "I") and dict(stack.scale).keys() <= {"mode"}


def _with_channel_axis(stack: Stack | None, frames: Sequence[Frame]) -> Stack | None:
    """Adds an axis to a stack whose frames become several pages each.

    Returns None if the frames differ in their number of pages.
    """
    pages_per_frame, *other_counts = {frame.page_count for frame in frames}
    if other_counts or pages_per_frame == 1:
        return None if other_counts else stack
    stack = stack or Stack("shaped", "", ()).of_pages(len(frames))
    axis = (frames[0].holds_slices and frames[0].rgb_array_axis) or "S"
    stack = stack._replace(axes=stack.axes + axis, shape=(*stack.shape, pages_per_frame))
    return stack if stack.is_valid() else None


def find_stacks(file: Any, frames: list[Frame], complete: bool) -> tuple[list[Stack | None], str]:
    """Returns the stack that each frame's pages belong to, and a notice for the user.

    Unless `complete`, the file may have more frames than these.
    """
    count = len(frames)
    declared = (file.imagej_metadata or {}).get("images", 1)
    if complete and count > 1 and declared > count * file.pages.first.samplesperpixel:
        raise damage_error(f"it declares {declared} frames, and holds {count}")
    loose = [_with_channel_axis(None, frames)] * count
    try:
        stacks = _described_stacks(file, frames, complete)
    except DESCRIPTION_ERRORS:
        return loose, _MISMATCH_NOTICE
    if not stacks or (all(map(_says_nothing, stacks)) and frames[0].page_count == 1):
        return loose, ""
    if not all(stack.is_valid() for stack in stacks):
        return loose, _MISMATCH_NOTICE
    described_count = sum(stack.page_count for stack in stacks)
    if described_count < count or (complete and described_count > count):
        return loose, _MISMATCH_NOTICE
    by_frame: list[Stack | None] = []
    for stack in stacks:
        its_frames = frames[len(by_frame) : len(by_frame) + stack.page_count]
        by_frame += [_with_channel_axis(stack, its_frames)] * len(its_frames)
    return by_frame, ""
