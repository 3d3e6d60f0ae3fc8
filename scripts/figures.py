"""Render the images in docs/images/ from generated data. `make figures` runs this."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from skimage.color import rgb2luv

import dtmrecon
from dtmrecon.visualization.hillshade import render_hillshade
from dtmrecon.visualization.preview import render_preview
from dtmrecon.visualization.rasterizer import Camera, render_mesh, render_points
from dtmrecon.visualization.scene import RenderScene
from dtmrecon.visualization.topology_plots import create_figure, save_figure

sys.path.append(str(Path(__file__).resolve().parents[1] / "sample_data"))
from landscapes import simulate_airborne_survey
from scanner import Scanner
from scenes import simulate_scene_scan
from shapes import evaluate_bearing_housing_sdf

PROJECT_ROOT = Path(__file__).resolve().parents[1]
IMAGE_DIRECTORY = PROJECT_ROOT / "docs/images"
PART_MESH_PATH = PROJECT_ROOT / "sample_data/part.ply"
VIEW_ANGLES = (32, 24)  # azimuth and elevation, in degrees
PANEL_SIZE = (560, 420)


def save_image_row(images, file_name):
    """Concatenate images of equal width horizontally, and save them with a 256-color palette."""
    row = Image.new("RGB", (sum(image.width for image in images), images[0].height))
    for index, image in enumerate(images):
        row.paste(image, (index * image.width, 0))
    row.quantize(256, dither=Image.Dither.NONE).save(IMAGE_DIRECTORY / file_name, optimize=True)


def render_panel(cloud=None, inliers=None, mesh=None):
    return render_preview(RenderScene(cloud, inliers, mesh), (VIEW_ANGLES,), PANEL_SIZE)


def draw_scanned_part():
    scanner = Scanner(
        noise=0.002,
        correlated_noise=0.0005,
        registration_error=0.0003,
        outlier_fraction=0.02,
        flake_fraction=0.02,
        mixed_pixel_fraction=0.5,
    )
    scan = scanner.scan(evaluate_bearing_housing_sdf, radius=115, center=(0, 0, 45), count=200_000)
    mesh = dtmrecon.reconstruct(scan.points)
    camera = Camera.fit_orthographic(1.2 * mesh.vertices - [0, 0, 10], *VIEW_ANGLES, (760, 600))
    light_cosines = np.abs(scan.normals @ [0.25, -0.55, 0.8])[:, None]
    colors = np.uint8((0.45 + 0.55 * light_cosines) * [205, 215, 228])
    radii = np.full(len(colors), 1.1)
    cloud_image = render_points(camera, scan.points, colors, radii, outline_strength=0.25)
    save_image_row([cloud_image, render_mesh(camera, mesh)], "scanned.png")


def draw_high_outlier_fraction():
    cloud = dtmrecon.corrupt(dtmrecon.sample(PART_MESH_PATH), add_outliers=0.9, add_noise=0.2)
    subsample = np.random.default_rng(0).permutation(cloud.points)[:150_000]
    cloud_camera = Camera.fit_orthographic(subsample, *VIEW_ANGLES, PANEL_SIZE)
    colors = np.full(subsample.shape, 70, np.uint8)
    mesh = dtmrecon.reconstruct(cloud.points)
    mesh_camera = Camera.fit_orthographic(mesh.vertices, *VIEW_ANGLES, PANEL_SIZE)
    cloud_image = render_points(cloud_camera, subsample, colors, np.full(len(subsample), 0.3))
    save_image_row([cloud_image, render_mesh(mesh_camera, mesh)], "swamped.png")


def draw_room():
    dtmrecon.reconstruct(simulate_scene_scan("room, three tripods").points, preview="room.png")
    save_image_row([Image.open("room.png")], "room.png")


def draw_terrain():
    points, images = simulate_airborne_survey("terraces", size=340, density=4, seed=2).points, []
    for surface in ("top", "terrain"):
        dtmrecon.reconstruct(points, "heights.tif", surface=surface)
        images.append(render_hillshade(dtmrecon.read_heights("heights.tif"), max_side_pixels=720))
    save_image_row(images, "terrain.png")


def draw_figure_iv_2():
    """Draw a cloud with outliers, and its offset surfaces for k = 1 and for the recipe's k."""
    recipe = PROJECT_ROOT / "configs/recipes/figure-iv-2.yaml"
    samples = dtmrecon.sample(PART_MESH_PATH, config=recipe)
    cloud = dtmrecon.corrupt(samples, config=recipe, label=True)
    mesh_panels = [
        render_panel(mesh=dtmrecon.reconstruct(PART_MESH_PATH, config=recipe, k=k))
        for k in (1, None)
    ]
    cloud_panel = render_panel(cloud, cloud.properties["outlier"] == 0)
    save_image_row([cloud_panel, *mesh_panels], "figure-iv-2.png")


def draw_figure_iv_3():
    """Draw the level sets of the DTM d and of the neighborhood radius δ, for two Gaussians."""
    rng = np.random.default_rng(0)
    points = np.vstack([rng.normal(0, 1, (300, 2)), rng.normal((5, 1), 0.8, (300, 2))])
    dtm, figure = dtmrecon.DTM(points, m0=1 / 30), create_figure(12, 5.6)
    # p shows the points, d the DTM and r the radius; a capital is the enlarged view.
    panels = figure.subplot_mosaic("pdD\nprR", width_ratios=(1.3, 1.3, 1))
    panels["p"].scatter(*points.T, c=dtmrecon.mean_shift(points).labels, s=6, cmap="coolwarm")
    panels["p"].set_title("600 points, colored by mean-shift")
    for keys, name, function in (("dD", "d", dtm), ("rR", "δ", dtm.radius)):
        for key, (left, right, bottom, top) in zip(
            keys, ((-4, 8, -4, 4), (-1.3, 1.3, -1.2, 1.2)), strict=True
        ):
            x, y = np.mgrid[left:right:400j, bottom:top:400j]
            values = function(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
            panels[key].contour(x, y, values, 16, linewidths=0.8)
            panels[key].set_title(f"{name}, m0 = 1/30" if key.islower() else f"{name}, in detail")
    for panel in panels.values():
        panel.set_aspect("equal")
    save_figure(figure, IMAGE_DIRECTORY / "figure-iv-3.png")


def generate_landscape_image(size=512):
    """Generate a square image of sky, hills, a sun and flowers, with shading and noise."""
    rng, image = np.random.default_rng(0), Image.new("RGB", (size, size), (110, 165, 230))
    canvas, x = ImageDraw.Draw(image), np.arange(size + 1)
    canvas.ellipse((340, 60, 440, 160), fill=(250, 215, 70))
    for height, scale, color in ((250, 45, (115, 100, 125)), (330, 90, (70, 140, 60))):
        ridge = height + 30 * np.sin(x / scale) + 8 * np.sin(4.3 * x / scale)
        canvas.polygon([(0, size), *zip(x, ridge, strict=True), (size, size)], fill=color)
    for left, top in rng.uniform((0, 380), size, (60, 2)):
        canvas.ellipse((left, top, left + 16, top + 12), fill=(210, 45, 50))
    shading = 1 + 0.08 * np.sin(x[:-1] / 37)[:, None] * np.cos(x[:-1] / 53)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7))) * shading[..., None]
    return Image.fromarray((pixels + rng.normal(0, 7, pixels.shape)).clip(0, 255).astype(np.uint8))


def draw_figure_iv_4():
    """Draw an image, its colors in the CIELUV chromaticity plane, and its segmentation."""
    generate_landscape_image().save("image.png")
    result = dtmrecon.cluster("image.png", "clustered.png", clusters=5)
    figure, subsample = create_figure(12, 4), slice(None, None, 11)
    colors = np.asarray(Image.open("image.png")).reshape(-1, 3)[subsample]
    input_axes, color_axes, output_axes = figure.subplots(1, 3)
    color_axes.scatter(*rgb2luv(colors)[:, 1:].T, c=colors / 255, s=2, rasterized=True)
    color_axes.scatter(*result.shifted[subsample, 1:].T, c="black", s=3, rasterized=True)
    color_axes.set(xlabel="u", ylabel="v", title="Colors and their modes")
    for axes, name in ((input_axes, "image"), (output_axes, "clustered")):
        axes.imshow(Image.open(f"{name}.png"))
        axes.set(title=name.capitalize(), xticks=[], yticks=[])
    save_figure(figure, "figure.png")
    save_image_row([Image.open("figure.png")], "figure-iv-4.png")


def draw_confidence_band():
    cloud_path = PROJECT_ROOT / "sample_data/torus_outliers.xyz"
    dtmrecon.topology(cloud_path, confidence=0.95, plot="band.png")
    save_image_row([Image.open("band.png")], "confidence.png")


def draw_tutorial_images():
    shutil.copy(PROJECT_ROOT / "sample_data/part_outliers.ply", "scan.ply")
    dtmrecon.reconstruct("scan.ply", preview="preview.png", report="report.html")
    save_image_row([Image.open("preview.png")], "preview.png")
    if chromium_path := shutil.which("chromium"):
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=chromium_path, args=["--enable-unsafe-swiftshader"]
            )
            page = browser.new_page(viewport={"width": 1280, "height": 1150})
            page.goto(Path("report.html").resolve().as_uri())
            page.wait_for_timeout(2000)
            page.screenshot(path=IMAGE_DIRECTORY / "report.png")
    else:
        print("Chromium is not installed, so report.png was not updated.")


def main():
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        draw_scanned_part()
        draw_high_outlier_fraction()
        draw_room()
        draw_terrain()
        draw_figure_iv_2()
        draw_figure_iv_3()
        draw_figure_iv_4()
        draw_confidence_band()
        draw_tutorial_images()
    print(f"Wrote {IMAGE_DIRECTORY.relative_to(PROJECT_ROOT)}/.")


if __name__ == "__main__":
    main()
