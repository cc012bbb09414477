"""Reading analog arrays: the DAC, the currents, read noise, the ADC, and the digital sums.

A band is rectangles that take the same inputs. Its converters are in planes, one for each copy and
slice, and each plane has a converter for every output. A band that is taller than
`rows_at_once` is read in groups of rows, and each group has a conversion of its own.
"""

from functools import cache

import numpy as np
from scipy.special import ndtri

from bitline._base.types import Array
from bitline.sim.analog import subsets
from bitline.sim.analog.product import STRIP, TILE_ROWS, multiply
from bitline.sim.native import kernel, pointer, subroutine, widest_vectors

# A MATMUL's record is these int64s. The first three are addresses.
BANDS, TERMS, NORMALS, BAND_COUNT, TERM_COUNT, INPUTS, OUTPUTS = range(7)
# A band's are these. The first seven are addresses, of:
#   CURRENTS   packed conductances, in ADC steps, of one group of rows after another
#   VARIANCES  packed variances of a read, if they differ within a column; else 0
#   NOISES     three rows of a float32 a converter: its variance for each unit of input power, its
#              own variance, and the root of the first
#   WORTHS     a float64 a converter; then for each output, that of the inputs' sum, and an offset
#   REALS      float32s: the DAC's zero, gain, low and high, the ADC's low and high, and the bends
#              of both: a value v becomes v / (1 + bend |v|)
#   DIGITAL    float32 weights [rows, columns], for the high parts of HIGH inputs a vector; else 0
#   OFFSETS    a float32 a converter, in its steps, if the ADCs have offsets; else 0
CURRENTS, VARIANCES, NOISES, WORTHS, REALS, DIGITAL, OFFSETS = range(7)
INPUT, ROWS, SIGNS, OUTPUT, COLUMNS, PLANES, STEPS, STEP_BITS, HIGH, KEY = range(7, 17)
# CURRENTS has HEIGHT rows, in groups of GROUP_ROWS. Row r takes input r modulo ROWS * SIGNS.
HEIGHT, GROUP_ROWS, BAND_WORDS = range(17, 20)
_DAC_LOW, _DAC_BEND, _ADC_BEND = 2, 6, 7  # among the REALS

_BLOCK_ROWS = 96  # steps of vectors that go through a band together
_NORMAL_COUNT = 1 << 14
_MAX_CONVERTERS = 8192 + STRIP


@cache
def normals() -> Array:
    """Return the shuffled quantiles of a Gaussian of variance 1/2, with their start repeated.

    The noise of one read is the sum of two stretches of this, so no converter needs its own draw.
    """
    quantiles = ndtri((np.arange(_NORMAL_COUNT) + 0.5) / _NORMAL_COUNT)
    table = np.random.default_rng(0).permutation(quantiles / quantiles.std() * 0.5**0.5)
    return np.resize(table.astype(np.float32), _NORMAL_COUNT + _MAX_CONVERTERS)


def scratch_bytes(depth: int, group_rows: int, converters: int) -> int:
    """Return the room that `_read_band` needs. A block has three tables of converters."""
    block = 4 * (_BLOCK_ROWS + 3) * (depth + group_rows + 3 * (converters + STRIP)) + 64
    return block + subsets.scratch_bytes(_BLOCK_ROWS, group_rows)


@kernel
def _mixed(state: int, value: int) -> int:
    """Hash a value into a state, with the finaliser of SplitMix64."""
    z = np.uint64(state) + np.uint64(value) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z ^ (z >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def _split(band: int, x: int, to: int, low_parts: int) -> None:
    """Add the products of a vector's high parts to its totals, and write what they leave."""
    fields = pointer(band, np.int64)
    inputs, low = pointer(x, np.float32), pointer(low_parts, np.float32)
    rows, columns, zero = fields[ROWS], fields[COLUMNS], pointer(fields[REALS], np.float32)[0]
    too_near, totals = -1, pointer(to, np.float64)
    for bit in range(8, -1, -1):  # the least reach that few enough inputs exceed, by halving
        trial, beyond = np.float32(too_near + (1 << bit)), 0
        for k in range(rows):
            beyond += abs(inputs[k] - zero) > trial
        if beyond > fields[HIGH]:
            too_near += 1 << bit
    reach = np.float32(too_near + 1)
    for k in range(rows):
        low[k] = min(max(inputs[k], zero - reach), zero + reach)
        high, weights = inputs[k] - low[k], pointer(fields[DIGITAL] + 4 * k * columns, np.float32)
        if high:
            for n in range(columns):
                totals[n] += high * weights[n]


@kernel
def _write_codes(band: int, x: int, to: int) -> float:
    """Write the DAC's codes for one vector, and return their sum."""
    widest_vectors()
    fields, inputs, codes = pointer(band, np.int64), pointer(x, np.float32), pointer(to, np.float32)
    rows, depth = fields[ROWS], fields[ROWS] * fields[SIGNS]
    reals = pointer(fields[REALS], np.float32)
    zero, gain, low, high = reals[0], reals[1], reals[2], reals[3]
    for k in range(rows):
        codes[k] = min(max(np.rint((inputs[k] - zero) * gain), low), high)
    for k in range(depth - rows):
        codes[rows + k], codes[k] = max(-codes[k], np.float32(0)), max(codes[k], np.float32(0))
    total = np.int32(0)
    for k in range(depth):
        total = np.int32(total + np.int32(codes[k]))
    return float(total)


@kernel
def _drive(band: int, drive: int, powers: int) -> None:
    """Write each step of one vector and its sum of squares. The codes lie where the last goes."""
    widest_vectors()
    fields = pointer(band, np.int64)
    depth, bits = fields[ROWS] * fields[SIGNS], fields[STEP_BITS]
    codes = pointer(drive + 4 * (fields[STEPS] - 1) * depth, np.float32)
    mask = np.int32((1 << bits) - 1)
    for step in range(fields[STEPS]):
        out, shift = pointer(drive + 4 * step * depth, np.float32), np.int32(step * bits)
        if fields[STEPS] > 1:
            for k in range(depth):
                part = np.float32(np.int32(np.int32(np.int32(abs(codes[k])) >> shift) & mask))
                out[k] = -part if codes[k] < 0 else part
        power = np.int32(0)
        for k in range(depth):
            level = np.int32(out[k])
            power = np.int32(power + level * level)
        pointer(powers, np.float32)[step] = power


@kernel
def _pick_group(band: int, group: int, drive: int, count: int, to: int, powers: int) -> None:
    """Copy what drives one group of rows in each of `count` steps, with its sum of squares."""
    fields = pointer(band, np.int64)
    depth, group_rows = fields[ROWS] * fields[SIGNS], fields[GROUP_ROWS]
    first, used = group * group_rows % depth, min(group_rows, fields[HEIGHT] - group * group_rows)
    for step in range(count):
        levels = pointer(drive + 4 * step * depth, np.float32)
        picked = pointer(to + 4 * step * group_rows, np.float32)
        source, power = first, np.int32(0)
        for k in range(used):
            picked[k], level = levels[source], np.int32(levels[source])
            power = np.int32(power + level * level)
            source = source + 1 if source + 1 < depth else 0  # the next copy takes the same inputs
        for k in range(used, group_rows):
            picked[k] = 0
        pointer(powers, np.float32)[step] = power


@kernel
def _bend(band: int, which: int, address: int, count: int) -> None:
    """Bend so many values as the DAC or the ADC does, unless that is straight."""
    values = pointer(address, np.float32)
    bend = pointer(pointer(band, np.int64)[REALS], np.float32)[which]
    if bend > 0:
        for k in range(count):
            values[k] = values[k] / (np.float32(1) + bend * abs(values[k]))


@kernel
def _add_offsets(band: int, currents: int) -> None:
    """Add the ADCs' offsets to one step's currents."""
    fields, current = pointer(band, np.int64), pointer(currents, np.float32)
    offsets = pointer(fields[OFFSETS], np.float32)
    for n in range(fields[PLANES] * fields[COLUMNS]):
        current[n] += offsets[n]


@kernel
def _takes_bits(band: int) -> bool:
    """Tell whether each step drives the rows with zeros and ones alone."""
    fields = pointer(band, np.int64)
    reals = pointer(fields[REALS], np.float32)
    is_unsigned = reals[_DAC_LOW] >= 0 or fields[SIGNS] == 2
    return bool(fields[STEP_BITS] == 1 < fields[STEPS] and is_unsigned and not reals[_DAC_BEND])


@kernel
def _currents(
    band: int, group: int, drive: int, count: int, to: int, variances: int, scratch: int
) -> None:
    """Write one group's currents in `count` steps, and their variances if the band has a table."""
    fields, levels = pointer(band, np.int64), pointer(drive, np.float32)
    depth, converters = fields[GROUP_ROWS], fields[PLANES] * fields[COLUMNS]
    pitch = converters + -converters % STRIP
    offset = 4 * group * depth * pitch
    for k in range(count * depth, (count + -count % TILE_ROWS) * depth):
        levels[k] = 0  # what is left there from other bands might be slow to multiply
    if _takes_bits(band):
        subsets.multiply_bits(count, depth, fields[CURRENTS] + offset, pitch, to, scratch)
    else:
        _bend(band, _DAC_BEND, drive, count * depth)
        multiply(drive, count, depth, fields[CURRENTS] + offset, pitch, to)
    _bend(band, _ADC_BEND, to, count * pitch)
    if fields[OFFSETS]:
        for step in range(count):
            _add_offsets(band, to + 4 * step * pitch)
    if fields[VARIANCES]:
        for k in range(count * depth):
            levels[k] *= levels[k]
        multiply(drive, count, depth, fields[VARIANCES] + offset, pitch, variances)


@kernel
def _convert(
    band: int,
    currents: int,
    variances: int,
    power: float,
    normals_at: tuple[int, int],
    worth: float,
    to: int,
) -> None:
    """Add one step's readings to the sums of its converters."""
    widest_vectors()
    fields, current = pointer(band, np.int64), pointer(currents, np.float32)
    count, sums = fields[PLANES] * fields[COLUMNS], pointer(to, np.float32)
    low, high = pointer(fields[REALS], np.float32)[4], pointer(fields[REALS], np.float32)[5]
    if fields[NOISES]:
        noises, spread = pointer(fields[NOISES], np.float32), pointer(variances, np.float32)
        first, second = pointer(normals_at[0], np.float32), pointer(normals_at[1], np.float32)
        if not fields[VARIANCES] and not noises[count]:  # which needs only one square root
            root = np.sqrt(power)
            for n in range(count):
                noise = root * noises[2 * count + n] * (first[n] + second[n])
                sums[n] += worth * min(max(np.rint(current[n] + noise), low), high)
            return
        if not fields[VARIANCES]:
            for n in range(count):
                spread[n] = power * noises[n]
        for n in range(count):
            noise = np.sqrt(spread[n] + noises[count + n]) * (first[n] + second[n])
            sums[n] += worth * min(max(np.rint(current[n] + noise), low), high)
    else:
        for n in range(count):
            sums[n] += worth * min(max(np.rint(current[n]), low), high)


@kernel
def _join(band: int, readings: int, codes_sum: float, to: int) -> None:
    """Add the readings of a band's planes, each times its worth, to the totals of its outputs."""
    widest_vectors()
    fields, totals = pointer(band, np.int64), pointer(to, np.float64)
    columns, planes = fields[COLUMNS], fields[PLANES]
    rest = pointer(fields[WORTHS] + 8 * planes * columns, np.float64)
    for plane in range(planes):
        reading = pointer(readings + 4 * plane * columns, np.float32)
        worth = pointer(fields[WORTHS] + 8 * plane * columns, np.float64)
        if plane < planes - 1:
            for n in range(columns):
                totals[n] += worth[n] * reading[n]
        else:  # the digital rest goes in the same pass
            for n in range(columns):
                digital = rest[n] * codes_sum + rest[columns + n]
                totals[n] = totals[n] + worth[n] * reading[n] + digital


@kernel
def _read_band(
    record: int, band: int, scratch: int, x: int, to: int, samples: int, sizes: tuple[int, int, int]
) -> None:
    """Add one band's share to the totals of all vectors, a block of vectors at a time."""
    widest_vectors()  # also for the loops that LLVM inlines here
    header, fields = pointer(record, np.int64), pointer(band, np.int64)
    lanes, vectors, event = sizes
    steps, depth = fields[STEPS], fields[ROWS] * fields[SIGNS]
    converters = fields[PLANES] * fields[COLUMNS]
    pitch, together = converters + -converters % STRIP, _BLOCK_ROWS // steps
    currents = scratch + -scratch % 64
    variances, readings = currents + 4 * _BLOCK_ROWS * pitch, currents + 8 * _BLOCK_ROWS * pitch
    groups = -(-fields[HEIGHT] // fields[GROUP_ROWS])
    # With several groups, each vector keeps its readings from one group to the next.
    readings_pitch = pitch if groups > 1 else 0
    drive = readings + 4 * max(pitch, together * readings_pitch)
    group_drive = drive + 4 * _BLOCK_ROWS * depth if groups > 1 else drive
    powers = group_drive + 4 * _BLOCK_ROWS * fields[GROUP_ROWS]
    codes_sums, key = pointer(powers + 4 * _BLOCK_ROWS, np.float32), _mixed(fields[KEY], event)
    low_parts = powers + 8 * _BLOCK_ROWS
    rest, takes_bits = low_parts + 4 * depth, _takes_bits(band)
    for first in range(0, lanes * vectors, together):
        count = min(together, lanes * vectors - first)
        for v in range(count):
            vector_address = x + 4 * ((first + v) * header[INPUTS] + fields[INPUT])
            if fields[HIGH]:
                totals = to + 8 * ((first + v) * header[OUTPUTS] + fields[OUTPUT])
                _split(band, vector_address, totals, low_parts)
                vector_address = low_parts
            own_drive, own_powers = drive + 4 * v * steps * depth, powers + 4 * v * steps
            codes = own_drive + 4 * (steps - 1) * depth
            codes_sums[v] = _write_codes(band, vector_address, codes)
            if takes_bits and groups == 1:
                subsets.write_picks(codes, depth, steps, v * steps, own_powers, rest)
            if not takes_bits or groups > 1 or fields[VARIANCES]:
                _drive(band, own_drive, own_powers)
        for group in range(groups):
            if groups > 1:
                _pick_group(band, group, drive, count * steps, group_drive, powers)
                for row in range(count * steps if takes_bits else 0):
                    levels = group_drive + 4 * row * fields[GROUP_ROWS]
                    subsets.write_picks(levels, fields[GROUP_ROWS], 1, row, powers + 4 * row, rest)
            _currents(band, group, group_drive, count * steps, currents, variances, rest)
            for v in range(count):
                lane, vector = divmod(first + v, vectors)
                sample_key = _mixed(key, pointer(samples, np.int64)[lane] if samples else -1)
                sums = readings + 4 * v * readings_pitch
                if group == 0:
                    for n in range(converters):
                        pointer(sums, np.float32)[n] = 0
                for step in range(steps):
                    draw = _mixed(sample_key, (vector * groups + group) * steps + step)
                    places = draw & (_NORMAL_COUNT - 1), (draw >> 32) & (_NORMAL_COUNT - 1)
                    normals_at = header[NORMALS] + 4 * places[0], header[NORMALS] + 4 * places[1]
                    row = v * steps + step
                    spread = variances + 4 * row * pitch if fields[VARIANCES] else variances
                    power = pointer(powers, np.float32)[row]
                    worth = np.float32(1 << step * fields[STEP_BITS])
                    row_currents = currents + 4 * row * pitch
                    _convert(band, row_currents, spread, power, normals_at, worth, sums)  # type: ignore[arg-type]
                if group == groups - 1:
                    totals = to + 8 * ((first + v) * header[OUTPUTS] + fields[OUTPUT])
                    _join(band, sums, codes_sums[v], totals)


@subroutine
def read(
    record: int, scratch: int, x: int, to: int, samples: int, lanes: int, vectors: int, event: int
) -> None:
    """Multiply float32 x[lanes, vectors, inputs] into float64 to[lanes, vectors, outputs].

    Noise depends on the band, the event, the vector and each lane's number in `samples` alone.
    """
    header = pointer(record, np.int64)
    totals, inputs = pointer(to, np.float64), pointer(x, np.float32)
    for n in range(lanes * vectors * header[OUTPUTS]):
        totals[n] = 0
    for number in range(header[BAND_COUNT]):
        band = header[BANDS] + 8 * BAND_WORDS * number
        _read_band(record, band, scratch, x, to, samples, (lanes, vectors, event))
    terms = pointer(header[TERMS], np.int32)  # three numbers each: an input, an output and a weight
    for v in range(lanes * vectors):
        for t in range(0, 3 * header[TERM_COUNT], 3):
            source, target, weight = terms[t], terms[t + 1], terms[t + 2]
            totals[v * header[OUTPUTS] + target] += inputs[v * header[INPUTS] + source] * weight
