"""Synthetic Gaussian splats, and PLY writers for them that are independent of dtmrecon."""

import struct

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import logit

SH_DC_BASIS = 0.28209479177387814
POSITION_COLUMNS, SH_DC_COLUMNS = ["x", "y", "z"], ["f_dc_0", "f_dc_1", "f_dc_2"]
SCALE_COLUMNS, ROTATION_COLUMNS = [f"scale_{i}" for i in range(3)], [f"rot_{i}" for i in range(4)]


def make_disk_splats(centers, normals, width, *, alpha=0.9, color=(0.5, 0.5, 0.5), flatness=0.05):
    """Make the columns of an uncompressed file, for disks that are perpendicular to `normals`.

    σ is `width` along the first two axes, and `flatness * width` along the third, the normal.
    """
    count = len(centers)
    # The shortest rotation from +z to n is the quaternion (z × n, 1 + z · n), normalized. The
    # 1e-9 keeps it nonzero for n = −z.
    xyzw = np.column_stack([-normals[:, 1], normals[:, 0], np.zeros(count), 1 + normals[:, 2]])
    quaternions = Rotation.from_quat(xyzw + [1e-9, 0, 0, 0]).as_quat()[:, [3, 0, 1, 2]]
    values = np.column_stack(
        [
            centers,
            np.zeros((count, 3)),
            (np.broadcast_to(color, (count, 3)) - 0.5) / SH_DC_BASIS,
            logit(np.broadcast_to(alpha, count)),
            np.log(np.broadcast_to(width, count)[:, None] * [1, 1, flatness]),
            quaternions,
        ]
    )
    names = [
        *POSITION_COLUMNS,
        "nx",
        "ny",
        "nz",
        *SH_DC_COLUMNS,
        "opacity",
        *SCALE_COLUMNS,
        *ROTATION_COLUMNS,
    ]
    return dict(zip(names, values.astype("<f4").T, strict=True))


def make_sphere_splats(count, radius=1.0, center=(0, 0, 0), **options):
    """Make tangent disks that cover a sphere, at the points of a Fibonacci lattice."""
    z, angles = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    ring_radii = np.sqrt(1 - z * z)
    normals = np.column_stack([ring_radii * np.cos(angles), ring_radii * np.sin(angles), z])
    return make_disk_splats(
        radius * normals + center, normals, 2.2 * radius / count**0.5, **options
    )


def concatenate_splats(*groups):
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def stack_columns(columns, names):
    return np.column_stack([columns[name] for name in names])


def build_ply_header(*elements):
    """Build a binary little-endian header. Each element is a tuple (name, count, properties)."""
    lines = ["ply", "format binary_little_endian 1.0"]
    for name, count, properties in elements:
        lines += [
            f"element {name} {count}",
            *(f"property {declaration}" for declaration in properties),
        ]
    return "\n".join([*lines, "end_header\n"]).encode()


def write_uncompressed_splats(path, columns):
    properties = [
        f"{'uchar' if column.dtype == np.uint8 else 'float'} {name}"
        for name, column in columns.items()
    ]
    records = np.rec.fromarrays(list(columns.values()))
    path.write_bytes(build_ply_header(("vertex", len(records), properties)) + records.tobytes())
    return path


def pack_bit_fields(fractions, widths, bits=0):
    """Quantize each value in [0, 1] to its bit width, and append it below `bits`."""
    for fraction, width in zip(fractions, widths, strict=True):
        bits = bits << width | round(fraction * (2**width - 1))
    return bits


def write_compressed_splats(path, columns, *, color_bounds=True, harmonics=None):
    """Write the compressed PLY of PlayCanvas, encoding one splat at a time.

    `harmonics`, shape (splat_count, coefficient_count), becomes the sh element.
    """
    groups = [
        stack_columns(columns, POSITION_COLUMNS),
        stack_columns(columns, SCALE_COLUMNS),
        0.5 + SH_DC_BASIS * stack_columns(columns, SH_DC_COLUMNS),
    ]
    alphas = 1 / (1 + np.exp(-columns["opacity"]))
    quaternions = stack_columns(columns, ROTATION_COLUMNS).astype(float)
    chunks, vertices = [], []
    for index, quaternion in enumerate(quaternions):
        if index % 256 == 0:
            chunk_bounds = [
                (group[index : index + 256].min(0), group[index : index + 256].max(0))
                for group in groups
            ]
            chunks.append(np.array(chunk_bounds[: 2 + color_bounds], "<f4").tobytes())
        position, scale, color = (
            (group[index] - low) / (high - low + 1e-30)
            for group, (low, high) in zip(groups, chunk_bounds, strict=True)
        )
        largest = int(np.abs(quaternion).argmax())
        smallest_three = (
            np.delete(quaternion, largest) * np.sign(quaternion[largest]) / 2**0.5 + 0.5
        )
        rgba = [*(color if color_bounds else groups[2][index]), alphas[index]]
        packed_values = (
            pack_bit_fields(position, (11, 10, 11)),
            pack_bit_fields(smallest_three, (10, 10, 10), largest),
            pack_bit_fields(scale, (11, 10, 11)),
            pack_bit_fields(rgba, [8] * 4),
        )
        vertices.append(struct.pack("<4I", *packed_values))
    bound_names = [POSITION_COLUMNS, [f"scale_{axis}" for axis in POSITION_COLUMNS], "rgb"]
    chunk_properties = [
        f"float {bound}_{name}"
        for names in bound_names[: 2 + color_bounds]
        for bound in ("min", "max")
        for name in names
    ]
    packed_properties = [
        f"uint packed_{field}" for field in ("position", "rotation", "scale", "color")
    ]
    elements = [
        ("chunk", len(chunks), chunk_properties),
        ("vertex", len(vertices), packed_properties),
    ]
    body = b"".join(chunks + vertices)
    if harmonics is not None:
        names = [f"uchar f_rest_{i}" for i in range(harmonics.shape[1])]
        elements.append(("sh", len(harmonics), names))
        body += ((harmonics / 8 + 0.5) * 256).astype(np.uint8).tobytes()
    path.write_bytes(build_ply_header(*elements) + body)
    return path
