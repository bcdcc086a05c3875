"""What the playground's tests do on the page."""

import base64
import io
import json
import threading

import PIL.Image
from playwright.sync_api import expect

from rabbet._core.images import upright_pixels
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML, fake_model

THINKER = CHATML.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}",
)
TOOLS = '[{"type": "function", "function": {"name": "tide", "parameters": {"additionalProperties": true}}}]'
PERSON = '{"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name", "age"]}'
MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
DESK = {"width": 1000, "height": 700}
PHONE = {"width": 320, "height": 640}
COMPLETIONS = "**/v1/chat/completions"
BEGUN = 'data: {"choices": [{"delta": {"content": "Hel"}}]}\n\n: keep-alive\n\n'


def seeing(replies, template=CHATML):
    """A model that decodes each picture, as a real one does."""
    return fake_model(
        scripted_logits(replies), template, context=4096, see=lambda image: upright_pixels(image, 8) and [0]
    )


def pausing(replies, after, patience=30):
    """A model that waits for the event once it has written `after` tokens, for `patience` seconds a token."""
    resume, scripts = threading.Event(), scripted_logits(replies)

    def next_writer(vocabulary):
        script = scripts(vocabulary)

        def write(written):
            if len(written) >= after:
                resume.wait(patience)
            return script(written)

        return write

    return fake_model(next_writer, CHATML, context=4096), resume


def field(page, label):
    return page.get_by_label(label, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def begin(page, text):
    field(page, "Message").fill(text)
    field(page, "Message").press("Enter")


def request_of(page, action):
    """The body that an action sends, once its reply has ended."""
    with page.expect_request(COMPLETIONS) as sent:
        action()
    expect(page.locator("#send")).to_be_enabled()
    return sent.value.post_data_json


def say(page, text):
    return request_of(page, lambda: begin(page, text))


def contents(body):
    return [message["content"] for message in body["messages"]]


def call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': arguments})}\n</tool_call>"


def png(colour="red", padded_to=0):
    PIL.Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue().ljust(padded_to, b"\0")


def image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def attach(page, **pictures):
    """Each keyword is a file's name, without .png."""
    count = page.locator("#attachments img").count() + len(pictures)
    files = [{"name": f"{name}.png", "mimeType": "image/png", "buffer": data} for name, data in pictures.items()]
    page.locator("#picker").set_input_files(files)
    expect(page.locator("#attachments img")).to_have_count(count)


def use_key(page, key):
    field(page, "API key").fill(key)
    button(page, "Use key").click()


def texts(page):
    return expect(page.locator("article .text"))


def hand_over(page, event, name, data, media_type="image/png"):
    """Pastes or drops a file."""
    script = """([event, name, bytes, type]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], name, {type}));
        const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
        document.body.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, options));
    }"""
    page.evaluate(script, [event, name, list(data), media_type])
