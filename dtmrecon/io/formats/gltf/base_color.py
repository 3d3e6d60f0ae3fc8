"""The base color of each glTF vertex (glTF 2.0, section 3.9.2).

    base color = COLOR_0 × baseColorFactor × baseColorTexture(uv)

An absent factor counts as 1. The product is computed in linear RGB: COLOR_0 and baseColorFactor are
stored as linear values, and the texture as sRGB. uv is the vertex's TEXCOORD_n after any
KHR_texture_transform, with (0, 0) at the upper left corner of the image. The texture is sampled at
the nearest texel, with the sampler's wrapS and wrapT modes.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from dtmrecon.core.arrays import Colors, Floats, Indices
from dtmrecon.io.colors import SRGB_TO_LINEAR, convert_linear_to_srgb
from dtmrecon.io.formats.gltf.document import GltfDocument
from dtmrecon.io.formats.image import decode_image

# A sampler's wrapping modes. Any other value means REPEAT, the default.
CLAMP_TO_EDGE, MIRRORED_REPEAT = 33071, 33648
GENERATOR_NAME = "dtmrecon"  # asset.generator


def bake_base_colors(document: GltfDocument) -> None:
    """Replace each primitive's COLOR_0 with its base color in 8-bit sRGB.

    trimesh passes 8-bit vertex colors through unchanged.
    """
    description = document.description
    if description.get("asset", {}).get("generator") == GENERATOR_NAME and (
        "materials" not in description
    ):
        return  # a dtmrecon file that has no material already stores COLOR_0 as sRGB

    @lru_cache(maxsize=1)
    def load_image(image_index: int) -> Colors | None:
        # An image that has a `uri` instead of a `bufferView` is never opened.
        view_index = description["images"][image_index].get("bufferView")
        return None if view_index is None else decode_image(document.read_buffer_view(view_index))

    for primitive in document.primitives:
        attributes, material = primitive["attributes"], document.get_pbr_material(primitive)
        factors = []
        if "COLOR_0" in attributes:
            factors.append(document.read_normalized_accessor(attributes["COLOR_0"])[:, :3])
        if texture_info := material.get("baseColorTexture"):
            texture = description["textures"][texture_info["index"]]
            image = load_image(texture["source"]) if "source" in texture else None
            if (
                image is not None
                and (uv := _read_texture_coordinates(document, attributes, texture_info))
                is not None
            ):
                sampler = (
                    description["samplers"][texture["sampler"]] if "sampler" in texture else {}
                )
                rows = _compute_texel_indices(uv[:, 1], image.shape[0], sampler.get("wrapT"))
                columns = _compute_texel_indices(uv[:, 0], image.shape[1], sampler.get("wrapS"))
                factors.append(SRGB_TO_LINEAR[image[rows, columns]])
        # If the texture is unreadable and there is no COLOR_0, baseColorFactor alone would
        # misrepresent the color, so the primitive gets none.
        if "baseColorFactor" in material and (factors or not texture_info):
            factors.append(np.array(material["baseColorFactor"][:3], float))
        if factors and "POSITION" in attributes:
            white = np.ones((description["accessors"][attributes["POSITION"]]["count"], 3))
            attributes["COLOR_0"] = document.add_accessor(
                convert_linear_to_srgb(math.prod(factors, start=white))
            )


def _read_texture_coordinates(
    document: GltfDocument, attributes: dict[str, int], texture_info: dict[str, Any]
) -> Floats | None:
    """Read uv, shape (vertex_count, 2), and apply the transform's scale, rotation and offset.

    Return None if the primitive lacks the TEXCOORD_n attribute that `texture_info` selects.
    """
    transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
    name = f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}"
    if name not in attributes:
        return None
    cos, sin = (function(transform.get("rotation", 0)) for function in (math.cos, math.sin))
    uv = np.nan_to_num(document.read_normalized_accessor(attributes[name]), posinf=0, neginf=0)
    uv = uv * transform.get("scale", 1)
    return uv @ [[cos, -sin], [sin, cos]] + transform.get("offset", 0)


def _compute_texel_indices(coordinates: Floats, texel_count: int, wrap_mode: int | None) -> Indices:
    """Map texture coordinates along one axis to texel indices."""
    if wrap_mode == MIRRORED_REPEAT:
        coordinates = 1 - abs(coordinates % 2 - 1)
    elif wrap_mode != CLAMP_TO_EDGE:
        coordinates = coordinates % 1
    return (coordinates * texel_count).clip(0, texel_count - 1).astype(np.int64)
