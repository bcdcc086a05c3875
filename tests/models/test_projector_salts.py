"""Encoding an image takes long enough to tell whether another user has sent it."""

import io

import PIL.Image
from support import vision_checkpoints

import rabbet
from rabbet.testing._models import CHATML


def test_an_image_is_encoded_and_read_once_for_each_salt(tmp_path, encodes):
    PIL.Image.new("RGB", (vision_checkpoints.TILE,) * 2, "red").save(file := io.BytesIO(), "PNG")
    folder, seen = vision_checkpoints.write_idefics(tmp_path / "vlm"), []
    with rabbet.load(folder, context=1024, threads=1, chat_template=CHATML) as model:
        for salt in ("a", "b", None, "a"):
            reply = model.chat().send("Colour?", images=[file.getvalue()], max_tokens=1, cache_salt=salt)
            seen.append((len(encodes), reply.usage.cached_tokens > 0))
    assert seen == [(1, False), (2, False), (3, False), (3, True)]
