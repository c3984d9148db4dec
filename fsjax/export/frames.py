"""Brings frames of any size to the working one, and heat maps back, as `Framing` and Pillow do.

JAX traces fixed sizes, so these steps are in ONNX's own operators. They avoid what runtimes compute
differently or lack: an antialiased `Resize`, bytes inside the graph, and branches of unlike shapes.
"""

import math
import re

import numpy as np
import onnx

from fsjax.modalities.image.framing import MIN_ORIENTED_ASPECT
from fsjax.modalities.image.modality import ImageModality

OPSET = 21

# In these templates, $x and $y are the input and the output, and other names with $ are local.
TO_PLANES = """
    $floats = Cast <to = 1> ($x)
    $y = Transpose <perm = [1, 2, 0, 3]> ($floats)
"""
DETECT_ROTATION = """
    $size = Shape <end = 2> ($x)
    $sides = Cast <to = 1> ($size)
    $logarithms = Log ($sides)
    $aspects = Mul ($logarithms, aspect_signs)
    $agreement = ReduceSum ($aspects)
    is_rotated = Less ($agreement, min_agreement)
    $y = Identity ($x)
"""
# A quarter turn of the first two axes if `is_rotated`, by one gather. `turn` is 0 or 1.
ROTATE = """
    $size = Shape <end = 2> ($x)
    $rest = Shape <start = 2> ($x)
    $height = Gather ($size, zero)
    $width = Gather ($size, one)
    $count = Mul ($height, $width)
    $indices = Range (zero, $count, one)
    $table = Reshape ($indices, $size)
    $flipped = Slice ($table, last, first, {turn}, last)
    $transposed = Transpose <perm = [1, 0]> ($flipped)
    $turned = Reshape ($transposed, last)
    $selected = Where (is_rotated, $turned, $indices)
    $turned_size = Shape ($transposed)
    $new_size = Where (is_rotated, $turned_size, $size)
    $order = Reshape ($selected, $new_size)
    $flat_shape = Concat <axis = 0> (last, $rest)
    $flat = Reshape ($x, $flat_shape)
    $y = Gather ($flat, $order)
"""
CROP = """
    frame = Shape <end = 2> ($x)
    $sides = Cast <to = 1> (frame)
    $edges = Mul ($sides, box)
    $rounded = Round ($edges)
    $corners = Cast <to = 7> ($rounded)
    starts = Gather ($corners, zero)
    ends = Gather ($corners, one)
    $y = Slice ($x, starts, ends, first_two)
    $shape = Shape ($y)
    $height_and_channels = Gather ($shape, height_and_channel_axes)
    $is_larger = Greater ($height_and_channels, working_height_and_grey)
    $larger = Cast <to = 1> ($is_larger)
    $both = ReduceMin ($larger)
    is_rounded = Greater ($both, half)
"""
# Swaps the first two axes, and resamples the new first one with Pillow's bicubic filter. Pillow
# shrinks colour as bytes, so each pass is then rounded.
RESAMPLE = """
    $swapped = Transpose <perm = [1, 0, 2, 3]> ($x)
    $given = Shape <end = 1> ($swapped)
    $rest = Shape <start = 1> ($swapped)
    $length = Cast <to = 1> ($given)
    $scale = Div ($length, {axis}_length)
    $stretch = Max ($scale, unit)
    $radius = Add ($stretch, $stretch)
    $diameter = Add ($radius, $radius)
    $tap_span = Ceil ($diameter)
    $tap_counts = Cast <to = 7> ($tap_span)
    $tap_count = Gather ($tap_counts, zero)
    $tap_indices = Range (zero, $tap_count, one)
    $taps = Cast <to = 1> ($tap_indices)
    $scaled = Mul ({axis}_centers, $scale)
    $centers = Sub ($scaled, half)
    $lowest = Sub ($centers, $radius)
    $starts = Ceil ($lowest)
    $positions = Add ($starts, $taps)
    $offsets = Sub ($positions, $centers)
    $relative = Div ($offsets, $stretch)
    $distances = Abs ($relative)
    $near_root = Sub (unit, $distances)
    $far_root = Add (unit, $near_root)
    $outer = Relu ($far_root)
    $outer_squared = Mul ($outer, $outer)
    $far_half = Mul ($outer_squared, $near_root)
    $far = Mul ($far_half, half)
    $slope = Mul ($distances, three_halves)
    $reduced = Sub ($slope, five_halves)
    $squared = Mul ($distances, $distances)
    $curve = Mul ($reduced, $squared)
    $near = Add ($curve, unit)
    $is_near = Less ($distances, unit)
    $cubic = Where ($is_near, $near, $far)
    $limit = Sub ($length, unit)
    $positive = Relu ($positions)
    $clamped = Min ($positive, $limit)
    $is_inside = Equal ($clamped, $positions)
    $inside = Cast <to = 1> ($is_inside)
    $weights = Mul ($cubic, $inside)
    $totals = ReduceSum ($weights, last)
    $normalized = Div ($weights, $totals)
    $filters = Unsqueeze ($normalized, second)
    $indices = Cast <to = 7> ($clamped)
    $flat = Flatten <axis = 1> ($swapped)
    $windows = Gather ($flat, $indices)
    $filtered = MatMul ($filters, $windows)
    $shape = Concat <axis = 0> (last, $rest)
    $exact = Reshape ($filtered, $shape)
    $raised = Add ($exact, half)
    $whole = Floor ($raised)
    $bytes = Clip ($whole, black, white)
    $y = Where (is_rounded, $bytes, $exact)
"""
FROM_PLANES = """
    $images = Transpose <perm = [2, 0, 1, 3]> ($x)
    $expanded = Expand ($images, channel_count)
    $y = Reshape ($expanded, working_shape)
"""
PLACE_HEATMAP = """
    $grids = Unsqueeze ($x, second)
    $leading = Shape <end = 2> ($grids)
    $box_size = Sub (ends, starts)
    $size = Concat <axis = 0> ($leading, $box_size)
    $enlarged = Resize <mode = "linear"> ($grids, , , $size)
    $region_size = Concat <axis = 0> (two_ones, $box_size)
    $inside = Resize <nearest_mode = "round_prefer_ceil"> (region, , , $region_size)
    $masked = Mul ($enlarged, $inside)
    $beyond = Sub (frame, ends)
    $margins = Concat <axis = 0> (two_zeros, starts, two_zeros, $beyond)
    $padded = Pad ($masked, $margins)
    $maps = Squeeze ($padded, second)
    $y = Transpose <perm = [1, 2, 0]> ($maps)
"""
TO_BATCH = "$y = Transpose <perm = [2, 0, 1]> ($x)"


def wrap_with_resizing(
    graph: onnx.GraphProto, modality: ImageModality, heat: bool
) -> onnx.GraphProto:
    """`graph` takes `pixels` at the working size, and gives a `grid` with `heat`."""
    rotates = modality.framing.aspect != 1
    steps = [TO_PLANES, *[DETECT_ROTATION, ROTATE.format(turn="second")] * rotates, CROP]
    steps += [RESAMPLE.format(axis="width"), RESAMPLE.format(axis="height"), FROM_PLANES]
    before = _chain_steps(steps, "uint8[n, height, width, channels] x", "float[n, h, w, c] pixels")
    nodes, outputs = [*before.node, *graph.node], list(graph.output[:3])
    if heat:
        steps = [PLACE_HEATMAP, *[ROTATE.format(turn="leading")] * rotates, TO_BATCH]
        after = _chain_steps(steps, "float[n, rows, columns] grid", "float[n, height, width] heat")
        nodes, outputs = [*nodes, *after.node], [*outputs, *after.output]
    used = {name for node in nodes for name in node.input}
    constants = _build_constants(modality)
    stored = [
        onnx.numpy_helper.from_array(constants[name], name)
        for name in sorted(used & constants.keys())
    ]
    return onnx.helper.make_graph(nodes, graph.name, before.input, outputs, stored)


def _chain_steps(steps: list[str], source: str, result: str) -> onnx.GraphProto:
    """Parses templates in sequence. `source` and `result` are declarations of tensors."""
    prefix = result.split()[-1]
    names = [source.split()[-1], *(f"{prefix}_{index}" for index in range(1, len(steps))), prefix]
    body = ""
    for index, step in enumerate(steps):
        step = re.sub(r"\$y\b", names[index + 1], re.sub(r"\$x\b", names[index], step))
        body += step.replace("$", f"{prefix}_{index}_")
    return onnx.parser.parse_graph(f"{prefix} ({source}) => ({result}) {{ {body} }}")


def _build_constants(modality: ImageModality) -> dict[str, np.ndarray]:
    framing, (height, width, channels) = modality.framing, modality.example_shape
    floats = {
        "aspect_signs": math.log(framing.aspect) * np.array([1, -1]),
        "min_agreement": -(math.log(MIN_ORIENTED_ASPECT) ** 2),
        "box": np.reshape(framing.box, (2, 2)).T,
        "region": (np.ones((1, 1)) if framing.region is None else framing.region)[None, None],
        "height_length": height,
        "width_length": width,
        "height_centers": np.arange(height)[:, None] + 0.5,
        "width_centers": np.arange(width)[:, None] + 0.5,
    } | {"half": 0.5, "unit": 1, "three_halves": 1.5, "five_halves": 2.5, "black": 0, "white": 255}
    integers = {
        "working_shape": [-1, height, width, channels],
        "working_height_and_grey": [height, 1],
        "height_and_channel_axes": [0, 3],
        "channel_count": [channels],
        "first": [np.iinfo(np.int32).min],
        "first_two": [0, 1],
        "two_zeros": [0, 0],
        "two_ones": [1, 1],
    } | {"zero": 0, "one": 1, "leading": [0], "second": [1], "last": [-1]}
    return {name: np.asarray(value, np.float32) for name, value in floats.items()} | {
        name: np.asarray(value, np.int64) for name, value in integers.items()
    }
