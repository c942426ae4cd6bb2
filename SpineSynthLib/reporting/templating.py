"""The Jinja environment of the HTML pages, which escapes every value, and the encoding of their images."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from PIL import Image

JPEG_QUALITY = 88
TEMPLATE_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    optimized=False,  # A process renders a template once, and constant folding costs more than it saves.
    trim_blocks=True,
    lstrip_blocks=True,
)


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
