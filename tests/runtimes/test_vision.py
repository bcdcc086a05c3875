"""Reading image files, and showing them to SmolVLM."""

import base64
import io
import json
import os
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import PIL.ExifTags
import PIL.Image
import PIL.ImageDraw
import pytest
from support.vision_checkpoints import write_idefics

import rabbet
from rabbet._cli.app import dispatch
from rabbet._core.images import MAX_BYTES, from_data_url, read_image, to_data_url, upright_pixels
from rabbet._models.resolve import resolve
from rabbet._runtimes.llama_cpp.mtmd import Encoder
from rabbet.testing._models import CHATML

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOUR = {"enum": ["green", "blue", "red", "yellow"]}
SCHEMA = {"type": "object", "properties": {"colour": COLOUR}, "required": ["colour"], "additionalProperties": False}
QUESTION = "What colour is the square?"
RED, WHITE = (255, 0, 0), (255, 255, 255)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]


def saved(pixels, kind="PNG", **options):
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def square(colour):
    pixels = PIL.Image.new("RGB", (200, 200), "white")
    pixels.paste(colour, (50, 50, 150, 150))
    return saved(pixels)


def plain(mode, colour, size=(16, 16)):
    return PIL.Image.new(mode, size, colour)


def orientation(number):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = number
    return exif


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = square("red")
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def image_part(data):
    return {"type": "image_url", "image_url": {"url": to_data_url(read_image(data))}}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_path_bytes_and_a_data_url_give_the_file_as_it_is(tmp_path, kind):
    data = saved(plain("RGB", RED), kind)
    (path := tmp_path / "no extension").write_bytes(data)
    image = read_image(data, "low")
    assert (image.data, image.media_type, image.detail) == (data, f"image/{kind.lower()}", "low")
    mislabelled = f"data:image/jpg;name=a;base64,{base64.encodebytes(data).decode()}"
    for source in (path, str(path), bytearray(data), to_data_url(image), mislabelled, read_image(data)):
        assert read_image(source, "low") == image
    assert read_image(image) is image


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        pytest.param(source, cause, id=cause)
        for source, cause in [
            ("absent.png", "'absent.png': No such file"),
            (".", "Is a directory"),
            ("a\0b", "null"),
            ("iVBOR" * 9999, "too long"),
            ("http://127.0.0.1:1/cat.png", "fetches no image"),
            ("data:image/png,abc", "must be of the form"),
            ("data:image/png;base64,é!", "not valid base64"),
            (b"", "is empty"),
            (b"<svg/>", "not a PNG"),
            (saved(plain("RGB", RED), "TIFF"), "GIF or BMP"),
            (square("red")[:20], "damaged"),
            (png_claiming(8001, 8000), "more than 64 million pixels"),
            (png_claiming(10_000, 10_000), "million pixels"),
            (png_claiming(100_000, 100_000), "pixels"),
            (7, "not int"),
        ]
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_is_no_usable_image_is_refused_in_a_line(source, cause):
    with pytest.raises(rabbet.InvalidRequest, match=cause) as raised:
        read_image(source)
    assert len(str(raised.value)) < 200
    assert "\n" not in str(raised.value)


def test_size_and_detail_are_checked():
    with pytest.raises(rabbet.InvalidRequest, match="larger than 32 MiB"):
        read_image(square("red").ljust(MAX_BYTES + 1))
    with pytest.raises(rabbet.InvalidRequest, match="auto, low or high, not 'max'"):
        read_image(square("red"), "max")


def test_a_url_never_reads_a_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(square("red"))
    for url in (str(path), path.as_uri()):
        with pytest.raises(rabbet.InvalidRequest, match="fetches no image"):
            from_data_url(url)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_image_is_refused(kind):
    data = saved(PIL.Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3)), kind)
    for tenths in range(1, 10):
        with pytest.raises(rabbet.InvalidRequest, match="damaged"):
            upright_pixels(read_image(data[: len(data) * tenths // 10]), 64)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(plain("RGBA", (0, 0, 0, 0))), WHITE),
        (saved(plain("RGBA", (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (saved(plain("LA", (0, 0))), WHITE),
        (saved(plain("RGB", RED), transparency=RED), WHITE),
        (saved(plain("P", RED)), RED),
        (saved(plain("P", RED), "GIF", transparency=0), WHITE),
        (saved(plain("1", 1)), WHITE),
        (saved(plain("I;16", 100 * 257)), (100, 100, 100)),
        (saved(plain("I;16", 300), transparency=300), WHITE),
        (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (saved(plain("RGB", RED), "GIF", save_all=True, append_images=[plain("RGB", "blue")]), RED),
        (saved(plain("RGB", RED), "MPO", save_all=True, append_images=[plain("RGB", "blue")]), RED),
    ],
    ids=lambda _: "",
)
def test_every_mode_looks_as_it_does_on_a_white_page(data, expected):
    assert upright_pixels(read_image(data), 64).getpixel((8, 8)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("number", "size", "corner"), [(1, (40, 20), (2, 2)), (3, (40, 20), (37, 17)), (6, (20, 40), (17, 2))]
)
def test_an_image_is_turned_as_its_exif_says_and_shrunk(kind, number, size, corner):
    stored = plain("RGB", WHITE, (400, 200))
    stored.paste(RED, (0, 0, 100, 100))
    pixels = upright_pixels(read_image(saved(stored, kind, exif=orientation(number))), 40)
    assert pixels.size == size
    assert pixels.getpixel(corner) == pytest.approx(RED, abs=10)


def test_a_small_image_is_not_enlarged():
    assert upright_pixels(read_image(square("red")), 4096).size == (200, 200)


def test_a_text_model_names_the_message_that_holds_an_image(model):
    with pytest.raises(rabbet.Unsupported, match=r"messages\[0\].* image.*text only"):
        model.chat().send(QUESTION, images=[square("red")])


@pytest.fixture(scope="module")
def smolvlm():
    with rabbet.load(SMOLVLM, context=1024) as loaded:
        yield loaded


def colour(chat, text=QUESTION, **options):
    return chat.send(text, schema=SCHEMA, include_schema_in_prompt=False, temperature=0, **options)


def test_each_image_is_encoded_once_and_never_taken_for_another(smolvlm, monkeypatch):
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    chat = smolvlm.chat()
    first = colour(chat, images=[square("red")])
    assert first.value == {"colour": "red"}
    assert first.usage.prompt_tokens < 100
    follow_up = colour(smolvlm.chat(messages=chat.to_openai()), "Which colour did you see?")
    assert follow_up.usage.cached_tokens >= first.usage.prompt_tokens
    assert colour(smolvlm.chat(system="Be brief."), images=[square("red")]).value == {"colour": "red"}
    assert len(encoded) == 1
    blue = colour(smolvlm.chat(), images=[square("blue")])
    assert blue.value == {"colour": "blue"}
    assert blue.usage.cached_tokens < 10
    assert len(encoded) == 2


def test_several_images_are_all_seen(smolvlm):
    reply = smolvlm.chat().send(
        "What are the colours of the two squares?", images=[square("red"), square("blue")], temperature=0, max_tokens=30
    )
    assert 2 * 64 < reply.usage.prompt_tokens < 3 * 64
    assert "red" in reply.text.lower()
    assert "blue" in reply.text.lower()


def test_an_image_in_a_tool_result_is_seen(smolvlm):
    call = {"id": "c1", "type": "function", "function": {"name": "photo", "arguments": "{}"}}
    for name in ("red", "blue"):
        messages = [
            {"role": "user", "content": "Take a photo."},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": [image_part(square(name))]},
        ]
        assert colour(smolvlm.chat(messages=messages)).value == {"colour": name}


def test_a_photo_stored_on_its_side_is_seen_upright(smolvlm):
    upright = plain("RGB", WHITE, (400, 160))
    PIL.ImageDraw.Draw(upright).text((40, 30), "HELLO", fill="black", font_size=90)
    photo = saved(upright.rotate(90, expand=True), "JPEG", exif=orientation(6))
    reply = smolvlm.chat().send("What word is written?", images=[photo], temperature=0, max_tokens=12)
    assert "hello" in reply.text.lower()


def test_a_cut_image_leaves_the_chat_as_it_was(smolvlm):
    chat = smolvlm.chat()
    with pytest.raises(rabbet.InvalidRequest, match="cut short"):
        chat.send(QUESTION, images=[square("red")[:-200]])
    assert chat.messages == []


@pytest.fixture
def run_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shape.png").write_bytes(square("blue"))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return [QUESTION, "--image", "shape.png", "--schema", "schema.json", "--no-schema-in-prompt", "--temperature", "0"]


def test_the_command_line_names_a_colour_under_a_schema(smolvlm, run_flags, monkeypatch, capsys):
    """With the model that is loaded already, and has most likely encoded this image: that takes seconds."""
    monkeypatch.setattr(rabbet, "load", lambda *_, **__: smolvlm)
    monkeypatch.setattr(smolvlm, "close", lambda: None)
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        assert not dispatch(["run", SMOLVLM, *run_flags])
    assert json.loads(capsys.readouterr().out) == {"colour": "blue"}


def test_the_command_line_loads_a_projector_and_shows_none_of_its_log(run_flags, tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    resolve(folder := write_idefics(tmp_path / "vlm"))
    (tmp_path / "chat.jinja").write_text(CHATML)
    command = [sys.executable, "-m", "rabbet", "run", folder, *run_flags, "--chat-template", "chat.jinja"]
    result = subprocess.run([*command, "--threads", "1"], capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["colour"] in COLOUR["enum"]
    assert len([line for line in result.stderr.splitlines() if "schema overruled" not in line]) <= 1
