"""Image files. They are read by content, and come out upright and in the colours that a viewer shows."""

from ccs_cli.formats.images.read import list_images, read_pictures, read_rgb, visible_files
from ccs_cli.formats.images.write import FORMATS, choose_format, format_of, write_pictures

__all__ = [
    "FORMATS",
    "choose_format",
    "format_of",
    "list_images",
    "read_pictures",
    "read_rgb",
    "visible_files",
    "write_pictures",
]
