"""A slow reader of packed pages, written from the pages in formats/ and sharing no code with ccs."""

import struct
import zlib
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, product
from math import ceil, floor, frexp
from pathlib import Path

import h5py
from safetensors.numpy import load_file

ENTROPY = Path(__file__).parent.parent / "ccs_cli/entropy"


def tensors(name):
    return {key: array.tolist() for key, array in load_file(ENTROPY / f"{name}.safetensors").items()}


MODEL, PREDICTOR = tensors("contexts"), tensors("predictor")
STARTS = [[0, *accumulate(table)] for table in MODEL["frequencies"]]
STAGED_STARTS = [[0, *accumulate(table)] for table in tensors("tables")["frequencies"]]
TERMS = "own", "vertical", "horizontal", "guide", "bias", "shift"
EDGES = 1, 3, 5, 8, 11, 15, 19, 24, 30, 36, 43, 51, 60, 70, 81, 93, 106, 120, 135, 152, 170, 190, 211, 233, 256


def first_section(data):
    """A section, and what follows it."""
    end = next(i for i, byte in enumerate(data) if byte < 128) + 1
    length = sum((byte & 127) << 7 * i for i, byte in enumerate(data[:end]))
    return data[end : end + length], data[end + length :]


def sections(data):
    while data:
        section, data = first_section(data)
        yield section


def read_aside(file, name):
    """The bytes of each sample that is stored aside, by its place in raster order."""
    with h5py.File(file) as opened:
        data, bits = opened[name][:-4].tobytes(), int(opened[name].attrs.get("sample", (1, 8))[1])
    for _ in range(4):
        _, data = first_section(data)
    planes, samples, position = zlib.decompress(data) if data else b"", {}, 0
    runs = len(planes) // (16 + bits // 8)
    for record in (planes[run::runs] for run in range(runs)):
        start = position + int.from_bytes(record[:8], "little")
        position = start + int.from_bytes(record[8:16], "little")
        samples |= dict.fromkeys(range(start, position), record[16:])
    return samples


def raw_bits(token):
    return 0 if token < 8 else token // 2 - 2


def base(token):
    return token if token < 8 else (2 + token % 2) << raw_bits(token)


class Stream:
    def __init__(self, coded, raw, lanes, starts):
        self.bytes, self.bits = iter(coded), (byte >> shift & 1 for byte in raw for shift in range(7, -1, -1))
        self.states, self.starts = [self.number(5) for _ in range(lanes)], starts

    def number(self, length):
        return int.from_bytes(bytes(next(self.bytes) for _ in range(length)), "little")

    def run(self, tables):
        """An integer for each table. `tokens` keeps their tokens."""
        self.tokens = []
        for index, table in enumerate(tables):
            starts, state = self.starts[table], self.states[index % len(self.states)]
            self.tokens.append(token := bisect_right(starts, state % 32768) - 1)
            state = (starts[token + 1] - starts[token]) * (state // 32768) + state % 32768 - starts[token]
            self.states[index % len(self.states)] = state * 65536 + self.number(2) if state < 2**24 else state
        signs = [1 - 2 * next(self.bits) if token else 0 for token in self.tokens]
        sizes = list(map(base, self.tokens))
        for bit, (index, token) in product(range(21), enumerate(self.tokens)):
            if raw_bits(token) > bit:
                sizes[index] += next(self.bits) << bit
        return [sign * size for sign, size in zip(signs, sizes, strict=True)]


def add_prediction(values):
    for i, j in values:
        known = [values[other] for other in ((i, j - 1), (i - 1, j)) if other in values]
        values[i, j] += sum(known) // max(len(known), 1)
    return values


def table_for(plane, sizes, guide, cell, height, width):
    row, (i, j) = len(sizes), cell
    own, beside, weights, bias = (MODEL[name][plane][row] for name in ("own", "beside", "guide", "bias"))
    around = [(max(i - 1, 0), j), (min(i + 1, height - 1), j), (i, max(j - 1, 0)), (i, min(j + 1, width - 1))]
    score = bias + sum(own[r] * s[cell] + beside[r] * sum(s[other] for other in around) for r, s in enumerate(sizes))
    score += sum(weights[r] * s[cell] for r, s in enumerate(guide))
    return bisect_right(MODEL["thresholds"], score)


def read_planes(file):
    with h5py.File(file) as opened:
        page = opened["page0"]
        data, rows, ordered = page[()].tobytes(), page.attrs["rows"].tolist(), "grid" not in page.attrs
        block, stride = map(int, page.attrs.get("grid", (16, 16)))
        height, width = (-(-int(side) // block) * block // stride for side in page.attrs["size"])
    coded, raw = sections(next(sections(data[:-4])))
    end = 2 + (len(rows) if ordered else sum(rows))
    chosen, stream = iter(coded[2:end]), Stream(coded[end:], raw, int.from_bytes(coded[:2], "little"), STARTS)
    cells, planes, guide = list(product(range(height), range(width))), [], []
    for plane, count in enumerate(rows):
        values, sizes = [], []
        for row in range(count):
            if row == 0 or not ordered:
                value = add_prediction(dict(zip(cells, stream.run([next(chosen)] * len(cells)), strict=True)))
            else:
                tables = [table_for(plane, sizes, guide, cell, height, width) for cell in cells]
                value = dict(zip(cells, stream.run(tables), strict=True))
            values.append([[value[i, j] for j in range(width)] for i in range(height)])
            sizes.append({cell: min(base(token), 255) for cell, token in zip(cells, stream.tokens, strict=True)})
        planes.append(values)
        guide = sizes
    return planes


def cut(length, most):
    parts = -(-length // most)
    return [range(length * i // parts, length * (i + 1) // parts) for i in range(parts)]


def leb128(data):
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0


def size_class(p):
    fraction, exponent = frexp(p)
    return 4 * (exponent - 1 + 5) + floor(4 * (2 * fraction - 1))


def read_patch(data, planes, down, across, every_row):
    """The integer of each measurement that was taken, by (plane, row, i, j). Skipped turns are left out."""
    numbers, data = first_section(data)
    coded, raw = first_section(data)
    numbers, cells = leb128(numbers), list(product(down, across))
    stream, setting = Stream(coded, raw, next(numbers), STAGED_STARTS), next(numbers)
    k, values, evidence = 0 if every_row else setting, {}, defaultdict(int)

    def around(i, j):
        beside = (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)
        return [(y, x) if y in down and x in across else (i, j) for y, x in beside]

    def predict(plane, row, i, j, stage):
        own, vertical, horizontal, guide, bias, shift = (PREDICTOR[name][min(plane, 1)][row] for name in TERMS)
        total, (north, south, west, east) = bias, around(i, j)
        for q in range(EDGES[stage]):
            total += own[q] * evidence[plane, q, i, j]
            total += vertical[q] * (evidence[plane, q, *north] + evidence[plane, q, *south])
            total += horizontal[q] * (evidence[plane, q, *west] + evidence[plane, q, *east])
        for g in range(EDGES[stage - 1] if stage else 0, EDGES[stage + 1] if plane else 0):
            total += guide[g] * evidence[0, g, i, j]
        return total / 2**shift

    for plane, table in enumerate([next(numbers) for _ in range(planes)]):
        means = add_prediction(dict(zip(cells, stream.run([table] * len(cells)), strict=True)))
        for cell, mean in means.items():
            values[plane, 0, *cell] = mean
            evidence[plane, 0, *cell] = min(round(4 / 2**k * sum(abs(means[c] - mean) for c in around(*cell))), 4095)
    groups = [[0], [1, 2]][: 1 + (planes > 1)]
    counts = [[next(numbers) for _ in range(next(numbers))] for _ in groups]
    counts[0] += [0] * (len(counts[-1]) - len(counts[0]))
    for stage, (group, members) in product(range(24), enumerate(groups)):
        if stage >= len(counts[group]) or (every_row and not counts[group][stage]):
            continue
        count, rows = counts[group][stage], range(EDGES[stage], EDGES[stage + 1])
        places = [(plane, row, *cell) for row, plane, cell in product(rows, members, cells)]
        p = {place: predict(*place, stage) for place in places}
        largest = set(sorted(places, key=lambda place: -p[place])[:count])
        chosen = [place for place in places if (size_class(p[place]) >= setting if every_row else place in largest)]
        tables = [64 * group + min(max(size_class(p[place]) + 4 * k, 0), 63) for place in chosen]
        values |= zip(chosen, stream.run(tables), strict=True)
        if every_row:
            quiet, strays = [place for place in places if place not in values], count - 1
            values |= dict.fromkeys(quiet, 0)
            gaps = stream.run([127 + (len(quiet) // max(strays, 1)).bit_length()] * strays)
            for rank, gap, more in zip(accumulate(map(abs, gaps)), gaps, stream.run([152] * strays), strict=True):
                values[quiet[rank - 1]] = (abs(more) + 1) * gap // abs(gap)
        for place in places:
            if_empty = min(round(p[place]), 4 >> k) if place in values else round(p[place])
            evidence[place] = min(round(16 / 2**k * abs(values[place])) if values.get(place) else if_empty, 4095)
    return values


def read_chosen(file, most_cells=16384, most_side=128):
    """Of a page with `brief`: each measurement in grey levels, by (plane, row, i, j)."""
    with h5py.File(file) as opened:
        page = opened["page0"]
        data, brief = page[:-4].tobytes(), page.attrs["brief"].tobytes()
    *size, _, _, chroma_rows, step, taken, _ = struct.unpack("<II8sHHfQf", brief)
    (height, width), planes = (-(-side // 16) for side in size), 3 if chroma_rows else 1
    downs = cut(height, most_cells // min(width, most_side))
    patches = product(downs, cut(width, most_cells // max(map(len, downs))))
    values = {}
    for patch, (down, across) in zip(sections(first_section(data)[0]), patches, strict=True):
        values |= read_patch(patch, planes, down, across, taken == 256 * planes * height * width)
    units = 2040 / ceil(2040 / step), step
    return {place: value * units[place[1] > 0] for place, value in values.items()}
