import pytest

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.png import chunk
from ccs_cli.images.picture import Appearance, Outline
from ccs_cli.images.write import choose_format


def test_hdr_pages_lose_their_tags_only_on_request():
    page = Outline(
        4, 4, "uint16", False, Appearance(png_colour=chunk(b"cICP", bytes([9, 16, 0, 1])))
    )
    assert choose_format([page]) == "png" and choose_format([page, page], "tiff") == "tiff"
    with pytest.raises(FormatError, match="HDR"):
        choose_format([page, page])
