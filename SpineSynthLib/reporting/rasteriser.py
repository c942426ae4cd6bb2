"""A z-buffer rasteriser for shaded images of surfaces.

It is written in NumPy because VTK's renderers need an OpenGL context, which a headless machine may not have.
"""

from collections.abc import Mapping

import numpy as np
from PIL import Image
from scipy import ndimage
from vtkmodules.vtkCommonDataModel import vtkPolyData

from SpineSynthLib.anatomy.levels import get_level_colour
from SpineSynthLib.imaging.meshes import get_points_and_faces
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.reporting.colour_maps import Colour
from SpineSynthLib.reporting.projection import ParallelProjection

LIGHT_DIRECTION = np.array([-0.38, -0.42, -0.82], np.float32)
"""The unit vector towards the light in view coordinates (right, down, forward)."""
AMBIENT_WEIGHT, DIFFUSE_WEIGHT, SPECULAR_WEIGHT, SPECULAR_EXPONENT = 0.36, 0.64, 0.13, 16
OCCLUSION_WEIGHT, OCCLUSION_WINDOW_MM, OCCLUSION_DEPTH_MM = 0.55, 7, 14
BACKGROUND_DEPTH_MM = 1e4
BARYCENTRIC_TOLERANCE = 1e-3


def render_surfaces(surfaces: Mapping[int, vtkPolyData], view: ParallelProjection, background: Colour) -> Image.Image:
    """Render each surface in the colour of its label. The surfaces must be closed, in LPS, with outward normals."""
    width, height = view.size_px
    depth_buffer = np.full(height * width, BACKGROUND_DEPTH_MM, np.float32)
    diffuse_buffer = np.zeros(height * width, np.float32)
    surface_index_buffer = np.zeros(height * width, np.uint8)
    for surface_index, surface in enumerate(surfaces.values()):
        pixel_indices, depths_mm, diffuse = _rasterise_triangles(*get_points_and_faces(surface), view)
        np.minimum.at(depth_buffer, pixel_indices, depths_mm)
        is_nearest = depths_mm == depth_buffer[pixel_indices]
        diffuse_buffer[pixel_indices[is_nearest]] = diffuse[is_nearest]
        surface_index_buffer[pixel_indices[is_nearest]] = surface_index

    foreground = np.flatnonzero(depth_buffer < BACKGROUND_DEPTH_MM)
    diffuse = diffuse_buffer[foreground].clip(0, 1)
    occlusion = _compute_ambient_occlusion(depth_buffer.reshape(height, width), view.px_per_mm).ravel()[foreground]
    brightness = (1 - OCCLUSION_WEIGHT * occlusion) * (AMBIENT_WEIGHT + DIFFUSE_WEIGHT * diffuse)
    specular = SPECULAR_WEIGHT * diffuse**SPECULAR_EXPONENT
    level_colours = np.array([get_level_colour(label) for label in surfaces], np.float32).reshape(-1, 3)
    base_colours = 0.15 + 0.85 * level_colours  # mixed with white
    shaded = base_colours[surface_index_buffer[foreground]] * brightness[:, None] + specular[:, None]
    rgb = np.full((height * width, 3), background, np.uint8)
    rgb[foreground] = 255 * shaded.clip(0, 1)
    return Image.fromarray(rgb.reshape(height, width, 3))


def _rasterise_triangles(points_lps: Array, faces: Array, view: ParallelProjection) -> tuple[Array, Array, Array]:
    """Return the flat pixel index, depth in mm and diffuse term of each pixel centre in a front-facing triangle."""
    # View coordinates in pixels, with pixel centres at integers.
    x, y = (view.to_pixels(points_lps) - 0.5).astype(np.float32).T.copy()
    z = (points_lps @ view.forward * view.px_per_mm).astype(np.float32)
    vertex_indices = faces.T.copy()  # (3, triangle count)
    (x1, x2), (y1, y2), (z1, z2) = (_compute_edge_vectors(values, vertex_indices) for values in (x, y, z))
    normals = np.array([y1 * z2 - z1 * y2, z1 * x2 - x1 * z2, x1 * y2 - y1 * x2])
    vertex_diffuse = _compute_vertex_diffuse(normals, vertex_indices, len(x))

    front_faces = np.flatnonzero(normals[2] < -1e-6)
    front_vertex_indices = vertex_indices[:, front_faces]
    box_indices, columns, rows = _enumerate_box_pixels(
        x.take(front_vertex_indices), y.take(front_vertex_indices), view.size_px
    )

    # The barycentric weights of the second and the third vertex, for each candidate pixel.
    face_indices, first_vertex = front_faces[box_indices], front_vertex_indices[0][box_indices]
    offset_x, offset_y = columns.astype(np.float32) - x[first_vertex], rows.astype(np.float32) - y[first_vertex]
    double_area = normals[2][face_indices]
    weight1 = (offset_x * y2[face_indices] - offset_y * x2[face_indices]) / double_area
    weight2 = (offset_y * x1[face_indices] - offset_x * y1[face_indices]) / double_area
    inside = np.flatnonzero(
        (weight1 >= -BARYCENTRIC_TOLERANCE)
        & (weight2 >= -BARYCENTRIC_TOLERANCE)
        & (weight1 + weight2 <= 1 + BARYCENTRIC_TOLERANCE)
    )
    fragment_vertex_indices = front_vertex_indices.take(box_indices[inside], axis=1)
    weight1, weight2 = weight1[inside], weight2[inside]

    def interpolate_vertex_values(values: Array) -> Array:
        first, second, third = values.take(fragment_vertex_indices)
        return first + weight1 * (second - first) + weight2 * (third - first)

    pixel_indices = rows[inside] * view.size_px[0] + columns[inside]
    depths_mm = interpolate_vertex_values(z) / np.float32(view.px_per_mm)
    return pixel_indices, depths_mm, interpolate_vertex_values(vertex_diffuse)


def _compute_edge_vectors(coordinates: Array, vertex_indices: Array) -> Array:
    """Return one component of the two edges from each triangle's first vertex, with shape (2, triangle count)."""
    vertex_coordinates = coordinates.take(vertex_indices)
    return vertex_coordinates[1:] - vertex_coordinates[0]


def _compute_vertex_diffuse(normals: Array, vertex_indices: Array, vertex_count: int) -> Array:
    """Return the mean Lambert term of the triangles at each vertex. `normals` has shape (3, triangle count)."""
    face_diffuse = LIGHT_DIRECTION @ normals / (np.sqrt((normals**2).sum(axis=0)) + 1e-12)
    sums = np.bincount(vertex_indices.ravel(), weights=np.tile(face_diffuse, 3), minlength=vertex_count)
    face_counts = np.bincount(vertex_indices.ravel(), minlength=vertex_count)
    return (sums / face_counts.clip(1)).astype(np.float32)


def _enumerate_box_pixels(vertex_x: Array, vertex_y: Array, size_px: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Return the triangle index, column and row of each pixel centre in each triangle's bounding box."""
    first_columns, column_counts = _compute_pixel_range(vertex_x, size_px[0])
    first_rows, row_counts = _compute_pixel_range(vertex_y, size_px[1])
    pixel_counts = column_counts * row_counts
    box_indices = np.arange(len(pixel_counts)).repeat(pixel_counts)
    box_starts = (pixel_counts.cumsum() - pixel_counts).astype(np.int32)
    offsets_in_box = np.arange(len(box_indices), dtype=np.int32) - box_starts[box_indices]
    rows, columns = np.divmod(offsets_in_box, column_counts[box_indices])
    return box_indices, columns + first_columns[box_indices], rows + first_rows[box_indices]


def _compute_pixel_range(vertex_coordinates: Array, size_px: int) -> tuple[Array, Array]:
    """Return the first pixel centre and the pixel count of each triangle along one image axis."""
    first = np.ceil(vertex_coordinates.min(axis=0)).clip(0, size_px).astype(np.int32)
    last = np.floor(vertex_coordinates.max(axis=0)).clip(-1, size_px - 1).astype(np.int32)
    return first, (last + 1 - first).clip(0)


def _compute_ambient_occlusion(depth_mm: Array, px_per_mm: float) -> Array:
    """Return, from 0 to 1, how far each pixel lies behind the mean depth of the foreground around it."""
    is_foreground = depth_mm < BACKGROUND_DEPTH_MM
    window_px = round(OCCLUSION_WINDOW_MM * px_per_mm) // 2 * 2 + 1  # odd, so that it is centred
    masked_mean_mm = ndimage.uniform_filter(depth_mm * is_foreground, window_px)
    foreground_fraction = ndimage.uniform_filter(is_foreground.astype(np.float32), window_px)
    mean_depth_mm = masked_mean_mm / foreground_fraction.clip(1e-3)
    return np.sqrt(((depth_mm - mean_depth_mm) / OCCLUSION_DEPTH_MM).clip(0, 1))
