"""A software z-buffer rasterizer for meshes and point clouds, which needs no display or GPU.

Triangles are flat shaded by two directional lights, and points are drawn as disks. Eye-dome
lighting (Boucheny, 2009) then multiplies each pixel's color by

    1 - strength * D / (D + 8 r),    D = Σ max(z - zᵢ, 0),

where z is the pixel's depth and zᵢ is the depth of each of the four pixels at offset r, all in
pixels. That outlines a mesh, and it is the only shading available for points without normals.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dtmrecon.core.arrays import Colors, Floats, Indices, Points
from dtmrecon.core.geometry import Mesh
from dtmrecon.runtime.jit import kernel, kernel_helper

PixelBuffer: TypeAlias = NDArray[np.float32]

DEFAULT_MESH_COLOR = (222, 205, 178)
BACK_FACE_COLOR = (112, 146, 190)
BACKGROUND_COLOR = (255, 255, 255)
# Antialiasing: images are rendered this many times larger on each axis, and then downsampled.
SUPERSAMPLING_FACTOR = 2
# Directions to the lights in the camera frame (right, down, forward). The key light is at the
# upper left, behind the camera.
KEY_LIGHT_DIRECTION = (-0.45, -0.6, -0.66)
FILL_LIGHT_DIRECTION = (0.7, 0.25, -0.67)
AMBIENT_INTENSITY = 0.33
KEY_INTENSITY = 0.7
FILL_INTENSITY = 0.17
# Scanned colors already include shading, so theirs is reduced by this fraction.
VERTEX_COLOR_SHADING_REDUCTION = 0.55
# The strength of eye-dome lighting.
MESH_OUTLINE_STRENGTH = 0.35
POINT_OUTLINE_STRENGTH = 0.6
# The ratio of the visible extent to the extent of the framed points.
FRAMING_MARGIN = 1.06
# Above this cosine between the view direction and the z axis, z cannot serve as the up vector.
MAX_UP_VECTOR_COSINE = 0.8
# A point below this cosine to the optical axis is far outside the image, and is clipped.
MIN_VIEW_COSINE = 0.1
# The weight of the vertex color on a back face, where it is blended with BACK_FACE_COLOR.
BACK_FACE_VERTEX_COLOR_WEIGHT = 0.25


@dataclass(frozen=True)
class Camera:
    """An orthographic or perspective projection onto the supersampled pixel grid."""

    center: Floats  # shape (3,): the eye if perspective, or else the center of the view
    # Shape (3, 3), with columns right, down and forward. Their length is in pixels per unit if
    # the camera is orthographic, and 1 otherwise.
    axes: Floats
    image_size: tuple[int, int]  # width and height, after downsampling
    focal_length: float | None = None  # in pixels; None if orthographic
    shows_back_faces: bool = True

    @classmethod
    def fit_orthographic(
        cls, points: Points, azimuth: float, elevation: float, image_size: tuple[int, int]
    ) -> Camera:
        """Create the orthographic camera that frames `points` tightly, with z up.

        The angles are in degrees. At azimuth 0 and elevation 0, the camera looks along +y.
        """
        yaw, pitch = math.radians(azimuth), math.radians(elevation)
        right = np.array([math.cos(yaw), math.sin(yaw), 0])
        forward = np.array(
            [-right[1] * math.cos(pitch), right[0] * math.cos(pitch), -math.sin(pitch)]
        )
        axes = np.column_stack([right, np.cross(forward, right), forward])
        camera_points = (points - points[0]) @ axes
        low, high = camera_points.min(axis=0), camera_points.max(axis=0)
        pixel_size = FRAMING_MARGIN * ((high - low)[:2] / image_size).max() or 1.0
        return cls(
            points[0] + axes @ (low + high) / 2,
            axes * SUPERSAMPLING_FACTOR / pixel_size,
            image_size,
        )

    @classmethod
    def create_perspective(
        cls, eye: Floats, forward: Floats, tan_half_fov: float, image_size: tuple[int, int]
    ) -> Camera:
        """Create a perspective camera at `eye` that looks along the unit vector `forward`.

        `tan_half_fov` is the tangent of half the horizontal field of view. The up vector is z,
        unless the camera looks along z, as a depth camera does in its own frame.
        """
        up = [0, -np.sign(forward[2]), 0] if abs(forward[2]) > MAX_UP_VECTOR_COSINE else [0, 0, 1]
        right = np.cross(forward, up) / np.linalg.norm(np.cross(forward, up))
        axes = np.column_stack([right, np.cross(forward, right), forward])
        return cls(eye, axes, image_size, SUPERSAMPLING_FACTOR * image_size[0] / (2 * tan_half_fov))

    def project(self, points: Points) -> Points:
        """Project points to (column, row, depth), in supersampled pixels.

        A perspective camera has logarithmic depth, and returns NaN for clipped points.
        """
        image_center = SUPERSAMPLING_FACTOR * np.array([*self.image_size, 0]) / 2
        projected = np.einsum("nx,xy->ny", points - self.center, self.axes)
        if self.focal_length is not None:
            is_in_front = projected[:, 2:] > MIN_VIEW_COSINE * np.linalg.norm(
                projected, axis=1, keepdims=True
            )
            depths = np.where(is_in_front, projected[:, 2:], np.nan)
            projected = self.focal_length * np.hstack([projected[:, :2] / depths, np.log(depths)])
        return projected + image_center

    def allocate_buffers(self) -> tuple[PixelBuffer, PixelBuffer]:
        """Allocate cleared color and depth buffers, at the supersampled size."""
        shape = SUPERSAMPLING_FACTOR * self.image_size[1], SUPERSAMPLING_FACTOR * self.image_size[0]
        return (
            np.full((*shape, 3), BACKGROUND_COLOR, np.float32),
            np.full(shape, np.inf, np.float32),
        )


def render_mesh(camera: Camera, mesh: Mesh) -> Image.Image:
    """Render a mesh with flat shading, which keeps defects visible. Back faces are blue."""
    color_buffer, depth_buffer = camera.allocate_buffers()
    colors = (
        np.full(mesh.vertices.shape, DEFAULT_MESH_COLOR, np.uint8)
        if mesh.colors is None
        else mesh.colors
    )
    faces = np.ascontiguousarray(mesh.faces, np.int32)
    projected_vertices = camera.project(mesh.vertices)
    _rasterize_triangles(
        projected_vertices,
        faces,
        np.ascontiguousarray(colors),
        mesh.colors is None,
        camera.shows_back_faces,
        color_buffer,
        depth_buffer,
    )
    return _resolve_image(color_buffer, depth_buffer, SUPERSAMPLING_FACTOR, MESH_OUTLINE_STRENGTH)


def render_points(
    camera: Camera,
    points: Points,
    colors: Colors,
    radii: Floats,
    outline_strength: float = POINT_OUTLINE_STRENGTH,
) -> Image.Image:
    """Render each point as a disk.

    Parameters
    ----------
    points, colors : shape (point_count, 3)
    radii : shape (point_count,), in pixels of the output image
    outline_strength : the strength of eye-dome lighting, from 0 to 1
    """
    color_buffer, depth_buffer = camera.allocate_buffers()
    radii = SUPERSAMPLING_FACTOR * radii
    _rasterize_disks(
        camera.project(points), np.ascontiguousarray(colors), radii, color_buffer, depth_buffer
    )
    return _resolve_image(color_buffer, depth_buffer, 1 + int(np.median(radii)), outline_strength)


def _resolve_image(
    color_buffer: PixelBuffer, depth_buffer: PixelBuffer, neighbor_offset: int, strength: float
) -> Image.Image:
    """Apply eye-dome lighting, and downsample to the output size."""
    _apply_eye_dome_lighting(color_buffer, depth_buffer, neighbor_offset, strength)
    return Image.fromarray(color_buffer.astype(np.uint8)).reduce(SUPERSAMPLING_FACTOR)


@kernel
def _rasterize_triangles(
    vertices: Points,
    faces: Indices,
    colors: Colors,
    is_uncolored: bool,
    shows_back_faces: bool,
    color_buffer: PixelBuffer,
    depth_buffer: PixelBuffer,
) -> None:
    """Rasterize triangles whose `vertices` are already projected.

    For a triangle (a, b, c), u = b - a and v = c - a, and (s, t) are the barycentric coordinates
    of b and c. Rows increase downward, so a front face has a negative `signed_area`.
    """
    height, width = depth_buffer.shape
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        x, y, z = vertices[a, 0], vertices[a, 1], vertices[a, 2]
        ux, uy, uz = vertices[b, 0] - x, vertices[b, 1] - y, vertices[b, 2] - z
        vx, vy, vz = vertices[c, 0] - x, vertices[c, 1] - y, vertices[c, 2] - z
        signed_area = ux * vy - uy * vx
        if not (signed_area < 0 or (shows_back_faces and signed_area > 0)):
            continue
        intensity = _compute_intensity(uy * vz - uz * vy, uz * vx - ux * vz, signed_area)
        if not is_uncolored and signed_area < 0:
            intensity += VERTEX_COLOR_SHADING_REDUCTION * (1 - intensity)
        for row in range(*_compute_pixel_range(y, uy, vy, height)):
            for column in range(*_compute_pixel_range(x, ux, vx, width)):
                s = ((column - x) * vy - (row - y) * vx) / signed_area
                t = ((row - y) * ux - (column - x) * uy) / signed_area
                depth = z + s * uz + t * vz
                if s < 0 or t < 0 or s + t > 1 or depth >= depth_buffer[row, column]:
                    continue
                depth_buffer[row, column] = depth
                for channel in range(3):
                    color = (
                        (1 - s - t) * colors[a, channel]
                        + s * colors[b, channel]
                        + t * colors[c, channel]
                    )
                    if signed_area > 0:
                        color = BACK_FACE_COLOR[channel] + (
                            not is_uncolored
                        ) * BACK_FACE_VERTEX_COLOR_WEIGHT * (color - BACK_FACE_COLOR[channel])
                    color_buffer[row, column, channel] = min(intensity * color, 255)


@kernel_helper
def _compute_pixel_range(
    origin: float, first_offset: float, second_offset: float, pixel_count: int
) -> tuple[int, int]:
    """Compute the half-open pixel range, on one axis, that spans `origin` and its two offsets."""
    low, high = (
        origin + min(0.0, first_offset, second_offset),
        origin + max(0.0, first_offset, second_offset),
    )
    return (
        math.ceil(min(max(low, 0.0), pixel_count)),
        math.floor(max(min(high, pixel_count - 1), -1.0)) + 1,
    )


@kernel_helper
def _compute_intensity(x: float, y: float, z: float) -> float:
    """Compute two-sided Lambertian shading for the unnormalized normal (x, y, z)."""
    scale = (-1 if z > 0 else 1) / math.sqrt(x * x + y * y + z * z)
    key_cosine = scale * (
        x * KEY_LIGHT_DIRECTION[0] + y * KEY_LIGHT_DIRECTION[1] + z * KEY_LIGHT_DIRECTION[2]
    )
    fill_cosine = scale * (
        x * FILL_LIGHT_DIRECTION[0] + y * FILL_LIGHT_DIRECTION[1] + z * FILL_LIGHT_DIRECTION[2]
    )
    return (
        AMBIENT_INTENSITY
        + KEY_INTENSITY * max(key_cosine, 0.0)
        + FILL_INTENSITY * max(fill_cosine, 0.0)
    )


@kernel
def _rasterize_disks(
    centers: Points,
    colors: Colors,
    radii: Floats,
    color_buffer: PixelBuffer,
    depth_buffer: PixelBuffer,
) -> None:
    """Rasterize disks of constant depth whose `centers` are already projected."""
    height, width = depth_buffer.shape
    for index in range(len(centers)):
        x, y, depth, radius = centers[index, 0], centers[index, 1], centers[index, 2], radii[index]
        if math.isnan(depth):
            continue
        for row in range(*_compute_pixel_range(y, -radius, radius, height)):
            for column in range(*_compute_pixel_range(x, -radius, radius, width)):
                if (column - x) ** 2 + (row - y) ** 2 <= radius**2 and (
                    depth < depth_buffer[row, column]
                ):
                    depth_buffer[row, column] = depth
                    for channel in range(3):
                        color_buffer[row, column, channel] = colors[index, channel]


@kernel
def _apply_eye_dome_lighting(
    color_buffer: PixelBuffer, depth_buffer: PixelBuffer, offset: int, strength: float
) -> None:
    """Darken each pixel by how far it lies behind its four neighbors at `offset` pixels."""
    height, width = depth_buffer.shape
    for row in range(offset, height - offset):
        for column in range(offset, width - offset):
            depth, depth_excess = depth_buffer[row, column], 0.0
            if depth == np.inf:
                continue
            for dy, dx in ((-offset, 0), (offset, 0), (0, -offset), (0, offset)):
                depth_excess += max(depth - depth_buffer[row + dy, column + dx], 0.0)
            # The darkening saturates, and is half of `strength` at depth_excess = 8 * offset.
            shade = 1 - strength * depth_excess / (depth_excess + 8 * offset)
            for channel in range(3):
                color_buffer[row, column, channel] *= shade
