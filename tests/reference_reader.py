"""A slow reader of packed pages, written from formats/. It shares no code with ccs."""

import struct
import zlib
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, product
from math import ceil, floor, frexp, log2, sqrt
from pathlib import Path

import h5py
from safetensors.numpy import load_file

ENTROPY = Path(__file__).parent.parent / "ccs_cli/entropy"


def tensors(name):
    return {
        key: array.tolist() for key, array in load_file(ENTROPY / f"{name}.safetensors").items()
    }


MODEL, PREDICTOR, NETWORK = tensors("contexts"), tensors("predictor"), tensors("network")
STARTS = [[0, *accumulate(table)] for table in MODEL["frequencies"]]
STAGED_STARTS = [[0, *accumulate(table)] for table in tensors("tables")["frequencies"]]
NETWORK_STARTS = [[0, *accumulate(table)] for table in NETWORK["frequencies"]]
TERMS = "own", "vertical", "horizontal", "guide", "bias", "shift"
EDGES = (
    1,
    3,
    5,
    8,
    11,
    15,
    19,
    24,
    30,
    36,
    43,
    51,
    60,
    70,
    81,
    93,
    106,
    120,
    135,
    152,
    170,
    190,
    211,
    233,
    256,
)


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
        self.bytes, self.bits = (
            iter(coded),
            (byte >> shift & 1 for byte in raw for shift in range(7, -1, -1)),
        )
        self.states, self.starts = [self.number(5) for _ in range(lanes)], starts

    def number(self, length):
        return int.from_bytes(bytes(next(self.bytes) for _ in range(length)), "little")

    def read_tokens(self, tables):
        self.tokens = []
        for index, table in enumerate(tables):
            starts, state = self.starts[table], self.states[index % len(self.states)]
            self.tokens.append(token := bisect_right(starts, state % 32768) - 1)
            state = (
                (starts[token + 1] - starts[token]) * (state // 32768)
                + state % 32768
                - starts[token]
            )
            self.states[index % len(self.states)] = (
                state * 65536 + self.number(2) if state < 2**24 else state
            )
        return self.tokens

    def run(self, tables):
        """An integer for each table. `tokens` keeps their tokens."""
        return expand(self.read_tokens(tables), self.bits)

    def escapes(self, quiet, count, first_gap_table):
        gaps = self.run([first_gap_table - 1 + (len(quiet) // max(count, 1)).bit_length()] * count)
        found = zip(
            accumulate(map(abs, gaps)), gaps, self.run([first_gap_table + 24] * count), strict=True
        )
        return {quiet[rank - 1]: (abs(more) + 1) * gap // abs(gap) for rank, gap, more in found}


def expand(tokens, bits):
    signs = [1 - 2 * next(bits) if token else 0 for token in tokens]
    sizes = list(map(base, tokens))
    for bit, (index, token) in product(range(21), enumerate(tokens)):
        if raw_bits(token) > bit:
            sizes[index] += next(bits) << bit
    return [sign * size for sign, size in zip(signs, sizes, strict=True)]


def add_prediction(values):
    for i, j in values:
        known = [values[other] for other in ((i, j - 1), (i - 1, j)) if other in values]
        values[i, j] += sum(known) // max(len(known), 1)
    return values


def table_for(plane, sizes, guide, cell, height, width):
    row, (i, j) = len(sizes), cell
    own, beside, weights, bias = (
        MODEL[name][plane][row] for name in ("own", "beside", "guide", "bias")
    )
    around = [
        (max(i - 1, 0), j),
        (min(i + 1, height - 1), j),
        (i, max(j - 1, 0)),
        (i, min(j + 1, width - 1)),
    ]
    score = bias + sum(
        own[r] * s[cell] + beside[r] * sum(s[other] for other in around)
        for r, s in enumerate(sizes)
    )
    score += sum(weights[r] * s[cell] for r, s in enumerate(guide))
    return bisect_right(MODEL["thresholds"], score)


def read_planes(file):
    with h5py.File(file) as opened:
        page = opened["page0"]
        data, rows, ordered = (
            page[()].tobytes(),
            page.attrs["rows"].tolist(),
            "grid" not in page.attrs,
        )
        block, stride = map(int, page.attrs.get("grid", (16, 16)))
        height, width = (-(-int(side) // block) * block // stride for side in page.attrs["size"])
    coded, raw = sections(next(sections(data[:-4])))
    end = 2 + (len(rows) if ordered else sum(rows))
    chosen, stream = (
        iter(coded[2:end]),
        Stream(coded[end:], raw, int.from_bytes(coded[:2], "little"), STARTS),
    )
    cells, planes, guide = list(product(range(height), range(width))), [], []
    for plane, count in enumerate(rows):
        values, sizes = [], []
        for row in range(count):
            if row == 0 or not ordered:
                value = add_prediction(
                    dict(zip(cells, stream.run([next(chosen)] * len(cells)), strict=True))
                )
            else:
                tables = [table_for(plane, sizes, guide, cell, height, width) for cell in cells]
                value = dict(zip(cells, stream.run(tables), strict=True))
            values.append([[value[i, j] for j in range(width)] for i in range(height)])
            sizes.append(
                {
                    cell: min(base(token), 255)
                    for cell, token in zip(cells, stream.tokens, strict=True)
                }
            )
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


def neighbours(cell, down, across):
    i, j = cell
    return [
        (y, x) if y in down and x in across else cell
        for y, x in ((i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1))
    ]


def turns(numbers, planes, every_row):
    """Of each: its stage, its group, that group's planes, and its count."""
    groups = [[0], [1, 2]][: 1 + (planes > 1)]
    counts = [[next(numbers) for _ in range(next(numbers))] for _ in groups]
    counts[0] += [0] * (len(counts[-1]) - len(counts[0]))
    for stage, (group, members) in product(range(24), enumerate(groups)):
        if stage < len(counts[group]) and (counts[group][stage] or not every_row):
            yield stage, group, members, counts[group][stage]


def read_coder_2(data, planes, down, across, every_row):
    """The integer of each measurement taken, by (plane, row, i, j), except in skipped turns."""
    numbers, data = first_section(data)
    coded, raw = first_section(data)
    numbers, cells = leb128(numbers), list(product(down, across))
    stream, setting = Stream(coded, raw, next(numbers), STAGED_STARTS), next(numbers)
    k, values, evidence = 0 if every_row else setting, {}, defaultdict(int)

    def around(i, j):
        return neighbours((i, j), down, across)

    def predict(plane, row, i, j, stage):
        own, vertical, horizontal, guide, bias, shift = (
            PREDICTOR[name][min(plane, 1)][row] for name in TERMS
        )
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
            evidence[plane, 0, *cell] = min(
                round(4 / 2**k * sum(abs(means[c] - mean) for c in around(*cell))), 4095
            )
    for stage, group, members, count in turns(numbers, planes, every_row):
        rows = range(EDGES[stage], EDGES[stage + 1])
        places = [(plane, row, *cell) for row, plane, cell in product(rows, members, cells)]
        p = {place: predict(*place, stage) for place in places}
        largest = set(sorted(places, key=lambda place: -p[place])[:count])
        chosen = [
            place
            for place in places
            if (size_class(p[place]) >= setting if every_row else place in largest)
        ]
        tables = [64 * group + min(max(size_class(p[place]) + 4 * k, 0), 63) for place in chosen]
        values |= zip(chosen, stream.run(tables), strict=True)
        if every_row:
            quiet = [place for place in places if place not in values]
            values |= dict.fromkeys(quiet, 0) | stream.escapes(quiet, count - 1, 128)
        for place in places:
            if_empty = min(round(p[place]), 4 >> k) if place in values else round(p[place])
            evidence[place] = min(
                round(16 / 2**k * abs(values[place])) if values.get(place) else if_empty, 4095
            )
    return values, {}


def take_bits(bits, count):
    return sum(next(bits) << place for place in range(count))


def bits_of_states(states):
    lengths = [(state.bit_length() - 25) >> place & 1 for state in states for place in range(4)]
    return lengths + [
        state >> place & 1 for state in states for place in range(state.bit_length() - 1)
    ]


def layer(name, inputs):
    return [
        sum(w * x for w, x in zip(row[:-1], inputs, strict=True)) / 2 ** row[-1]
        for row in NETWORK[name]
    ]


def limit(numbers, most=2047):
    return [min(max(round(number), 0), most) for number in numbers]


def network_class(p):
    fraction, exponent = frexp(p)
    return 8 * (exponent - 3) + floor(8 * (2 * fraction - 1)) if p > 0 else -999


def read_row_zero(stream, offsets, planes, down, across):
    """Of coder 4: each plane, and then any map."""
    cells, found = list(product(down, across)), []
    halves = [
        [(i, j) for i, j in cells if (i - down[0] + j - across[0]) % 2 == odd] for odd in (0, 1)
    ]
    for plane in range(len(offsets) // 2):
        residuals, before = (
            {},
            found[plane - 1 if plane < planes else 0] if plane else dict.fromkeys(cells, 0),
        )
        for half, offset in zip(halves, offsets[2 * plane :], strict=False):
            tables = []
            for cell in half:
                around = neighbours(cell, down, across)
                a = sum(abs(before[other]) for other in [cell, cell, *around]) // (
                    4 if plane in (1, planes) else 1
                )
                a += 4 + 2 * sum(abs(residuals.get(other, 0)) for other in around)
                size = (min(a, 2**20) ** 2).bit_length() - 45 + offset
                tables.append((192 if plane < planes else 232) + min(max(size, 0), 39))
            residuals |= zip(half, stream.run(tables), strict=True)
        found.append(residuals)
    return [add_prediction({cell: residuals[cell] for cell in cells}) for residuals in found]


def read_coder_4(data, planes, down, across, every_row, tilted):
    """As for coder 2, and the level of each cell."""
    numbers, data = first_section(data)
    coded, raw = first_section(data)
    numbers, cells, stream = (
        leb128(numbers),
        list(product(down, across)),
        Stream(coded, raw, 0, NETWORK_STARTS),
    )
    lanes, kept, setting, has_map = (next(numbers) for _ in range(4))
    lengths = [24 + take_bits(stream.bits, 4) for _ in range(lanes)]
    stream.states = [take_bits(stream.bits, length) + 2**length for length in lengths]
    kept = [next(stream.bits) for _ in range(kept)]
    means = read_row_zero(
        stream, [next(numbers) for _ in range(2 * (planes + has_map))], planes, down, across
    )
    levels, k = means.pop() if has_map else {}, 0 if every_row else setting
    values = {
        (plane, 0, *cell): mean for plane in range(planes) for cell, mean in means[plane].items()
    }
    evidence, late = defaultdict(int), []

    def e(magnitude):
        return min(round(16 * sqrt(magnitude / 2**k)), 255)

    def known(members, cell, first_row, last_row):
        sides = product(neighbours(cell, down, across) if first_row == 0 else [], members)
        contrasts = [e(abs(means[plane][other] - means[plane][cell])) for other, plane in sides]
        rows = range(max(first_row, 1), last_row)
        return contrasts + [evidence[plane, row, *cell] for row, plane in product(rows, members)]

    for stage, group, members, count in turns(numbers, planes, every_row):
        name, rows = f"{('luma', 'chroma')[group]}.{stage}.", range(EDGES[stage], EDGES[stage + 1])
        u, p = {}, {}
        for cell in cells:
            flags = [64, 64 * (not every_row), 64 * tilted, 4 * levels.get(cell, 0)]
            guide = known([0], cell, EDGES[stage - 1] if stage else 0, rows.stop) if group else []
            u[cell] = limit(
                layer(name + "first", flags + known(members, cell, 0, rows.start) + guide)
            )
        for cell in cells:
            north, south, west, east = (
                u[other][: 6 if group else 12] for other in neighbours(cell, down, across)
            )
            sums = [a + b for a, b in zip(north + west, south + east, strict=True)]
            predicted = layer(name + "last", limit(layer(name + "second", u[cell] + sums)))
            p |= zip(
                ((plane, row, *cell) for row, plane in product(rows, members)),
                predicted,
                strict=True,
            )
        places = [(plane, row, *cell) for row, plane, cell in product(rows, members, cells)]
        for plane, row, *cell in [] if every_row else places:
            latest = known([plane], tuple(cell), EDGES[stage - 1] if stage else 0, rows.start)
            p[plane, row, *cell] = max(p[plane, row, *cell], max(latest) / 4)
        largest = set(sorted(places, key=lambda place: -p[place])[:count])
        chosen = [
            place
            for place in places
            if (network_class(p[place]) >= setting if every_row else place in largest)
        ]
        classes = limit((network_class(p[place]) + 4 * k for place in chosen), 47)
        tokens = stream.read_tokens([48 * group + 96 * (not every_row) + each for each in classes])
        late.append((chosen, tokens))
        if every_row:
            quiet = sorted(set(places) - set(chosen), key=places.index)
            values |= dict.fromkeys(quiet, 0) | stream.escapes(quiet, count - 1, 272)
            bases = list(map(base, range(48)))
            evidence |= {
                place: e(bases[bisect_right(bases, abs(values[place])) - 1]) for place in quiet
            }
        else:
            evidence |= zip(places, limit((p[place] for place in places), 255), strict=True)
        evidence |= {place: e(base(token)) for place, token in zip(chosen, tokens, strict=True)}
    bits = iter(kept + bits_of_states(stream.states)[::-1])
    for chosen, tokens in late:
        values |= zip(chosen, expand(tokens, bits), strict=True)
    assert not any(bits)
    return values, levels


def row_factor(tilt, plane, row):
    given, knots = (
        struct.unpack("12b", tilt or bytes(12))[6 * min(plane, 1) :],
        [0, 2, 4, 6, log2(255)],
    )
    if row == 0:
        return 2 ** (given[0] / 16)
    knot = min(bisect_right(knots, log2(row)), 4)
    share = (log2(row) - knots[knot - 1]) / (knots[knot] - knots[knot - 1])
    return 2 ** ((given[knot] + share * (given[knot + 1] - given[knot])) / 16)


def read_chosen(file, most_cells=16384, most_side=128):
    """Of a page with `brief`: each measurement in grey levels, by (plane, row, i, j)."""
    with h5py.File(file) as opened:
        page = opened["page0"]
        data, brief, is_coder_4 = (
            page[:-4].tobytes(),
            page.attrs["brief"].tobytes(),
            4 in page.attrs["ccs"][2:],
        )
    *size, _, _, chroma_rows, step, taken, _ = struct.unpack("<II8sHHfQf", brief)
    (height, width), planes = (-(-side // 16) for side in size), 3 if chroma_rows else 1
    downs = cut(height, most_cells // min(width, most_side))
    patches = product(downs, cut(width, most_cells // max(map(len, downs))))
    parts, found = sections(first_section(data)[0]), {}
    tilt = next(parts) if is_coder_4 else b""
    for patch, (down, across) in zip(parts, patches, strict=True):
        about = patch, planes, down, across, taken == 256 * planes * height * width
        values, levels = read_coder_4(*about, bool(tilt)) if is_coder_4 else read_coder_2(*about)
        for (plane, row, *cell), value in values.items():
            own = step * row_factor(tilt, plane, row)
            unit = own * 2 ** (levels.get(tuple(cell), 0) / 4) if row else 2040 / ceil(2040 / own)
            found[plane, row, *cell] = value * unit
    return found
