"""Pictures in the playground, and errors that say which one is meant."""

import io
import re

import PIL.Image
from playwright.sync_api import expect
from support.browsing import attach, button, contents, field, hand_over, image_part, png, say, seeing

from rabbet._core import images as _images
from rabbet._server import body
from rabbet.testing import scripted


def test_images_are_picked_pasted_and_dropped(visit):
    page = visit(seeing(["Red."]))
    with page.expect_file_chooser() as chooser:
        button(page, "Attach image").click()
    chooser.value.set_files({"name": "picked.png", "mimeType": "image/png", "buffer": png()})
    hand_over(page, "paste", "pasted.png", png())
    hand_over(page, "drop", "dropped.png", png())
    for name, media_type in [("notes.txt", "text/plain"), ("broken.png", "image/png")]:
        hand_over(page, "drop", name, b"words", media_type)
        expect(page.get_by_role("alert")).to_contain_text(f"{name} was not attached")
    expect(page.locator("#attachments img")).to_have_count(3)
    button(page, "Remove pasted.png").click()
    image = image_part(png())
    assert contents(say(page, "Colour?")) == [[image, image, {"type": "text", "text": "Colour?"}]]
    expect(page.locator(".reply .text")).to_have_text("Red.")
    expect(page.locator(".user img")).to_have_count(2)
    expect(page.locator("#attachments img")).to_have_count(0)
    hand_over(page, "paste", "kept.png", png())
    expect(page.get_by_alt_text("kept.png")).to_be_visible()
    say(page, "Beyond the script")
    expect(page.locator("#attachments").get_by_alt_text("kept.png")).to_be_visible()


def test_a_model_without_sight_takes_no_image(visit):
    page = visit(scripted([]))
    expect(button(page, "Attach image")).to_be_disabled()
    expect(button(page, "Attach image")).to_have_accessible_description("This model reads text only.")
    hand_over(page, "drop", "red.png", png())
    expect(page.get_by_role("alert")).to_have_text("red.png was not attached. This model reads text only.")


def test_each_file_that_is_not_attached_is_named(visit):
    page = visit(seeing([]))
    files = {"a.png": b"words", "b.png": png(), "c.png": b""}
    page.locator("#picker").set_input_files([{"name": n, "mimeType": "image/png", "buffer": files[n]} for n in files])
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^a\.png was not attached.*\sc\.png was not attached"))
    expect(page.locator("#attachments img")).to_have_count(1)


def test_the_servers_error_names_the_picture(visit, server, monkeypatch):
    monkeypatch.setattr(_images, "MAX_BYTES", 1000)
    page = visit(seeing(["Red."]))
    alert = expect(page.get_by_role("alert"))
    field(page, "System prompt").fill("Be brief.")
    attach(page, first=png())
    say(page, "Colour?")
    attach(page, small=png(), large=png(padded_to=1001))
    say(page, "And these?")
    alert.to_have_text(re.compile(r"^large\.png \(picture 2\): the image is larger"))
    button(page, "Remove large.png").click()
    server.start(scripted([]))
    say(page, "And this?")
    alert.to_have_text(re.compile(r"^first\.png \(picture 1 of your message 1\): the model reads text only"))


def test_a_picture_that_is_damaged_past_its_header_is_named(visit):
    PIL.Image.linear_gradient("L").save(file := io.BytesIO(), "JPEG")
    page = visit(seeing([]))
    attach(page, whole=png(), cut=file.getvalue()[:-300])  # a browser shows as much of it as there is
    say(page, "Colours?")
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^cut\.png \(picture 2\): the image is cut short"))


def test_a_request_that_is_too_large_names_the_largest_pictures(visit, monkeypatch):
    monkeypatch.setattr(body, "MAX_BODY", 1 << 17)
    page = visit(seeing([]))
    attach(page, small=png(), large=png(padded_to=3 << 16))
    say(page, "Colours?")
    expect(page.get_by_role("alert")).to_contain_text("large.png (picture 2) takes 0.3 MiB, small.png (picture 1)")
    expect(page.locator("#attachments img")).to_have_count(2)
