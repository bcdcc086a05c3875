"""An image that proves damaged only once its pixels are read."""

import io

import PIL.Image
import pytest

from rabbet import InvalidRequest
from rabbet._core.images import upright_pixels
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML, fake_model


@pytest.mark.parametrize("overflow", ["error", "drop_turns", "slide"])
def test_the_error_says_which_it_is(overflow):
    PIL.Image.radial_gradient("L").save(file := io.BytesIO(), "PNG")
    whole = file.getvalue()
    model = fake_model(scripted_logits([]), CHATML, context=4096, see=lambda image: upright_pixels(image, 64) and [0])
    with pytest.raises(InvalidRequest, match=r"^messages\[1\]\.content\[1\]: "):
        model.chat(system="Look.", overflow=overflow).send("Which?", images=[whole, whole[: len(whole) // 2]])
