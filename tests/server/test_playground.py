"""The playground, in a real browser, against the real server."""

import base64
import io
import json
import re
import shutil
import threading
from contextlib import ExitStack

import httpx
import PIL.Image
import pytest
from fakes import overruling
from playwright.sync_api import expect, sync_playwright
from serving import serving

from rabbet.testing import scripted
from rabbet.testing._models import CHATML, fake_model
from rabbet.testing._writers import script_writers

THINKER = CHATML.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}",
)
TOOLS = '[{"type": "function", "function": {"name": "tide", "parameters": {"additionalProperties": true}}}]'
PERSON = '{"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name", "age"]}'
MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
DESK = {"width": 1000, "height": 700}
PHONE = {"width": 320, "height": 640}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        yield browser.new_page()


@pytest.fixture
def visit(tab):
    """Opens the playground. Any request to another origin, and any error in the console, fails the test."""
    expect.set_options(timeout=20_000)
    faults = []

    def visit(model, viewport=DESK, **settings):
        url = stack.enter_context(serving(stack.enter_context(model), **settings))
        for event, listener in {
            "request": lambda request: request.url.startswith((f"{url}/", "data:")) or faults.append(request.url),
            "console": lambda entry: entry.type != "error" or is_refusal(entry) or faults.append(entry.text),
            "pageerror": lambda error: faults.append(error),
        }.items():
            tab.on(event, listener)
            stack.callback(tab.remove_listener, event, listener)
        tab.set_viewport_size(viewport)
        tab.goto(url)
        expect(tab.locator("#model, #notice").filter(has_text=re.compile("."))).to_be_visible()
        return tab

    with ExitStack() as stack:
        yield visit
    assert not faults


def is_refusal(entry):
    """The browser itself logs each failed call of the API."""
    return entry.text.startswith("Failed to load resource") and "/v1/" in entry.location["url"]


def pausing(replies, after):
    """A model that waits for the event once it has written `after` tokens."""
    resume, scripts = threading.Event(), script_writers(replies)

    def next_writer(vocabulary):
        script = scripts(vocabulary)

        def write(written):
            if len(written) >= after:
                resume.wait(30)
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
    with page.expect_request("**/v1/chat/completions") as sent:
        action()
    expect(page.locator("#send")).to_be_visible()
    return sent.value.post_data_json


def say(page, text):
    return request_of(page, lambda: begin(page, text))


def contents(body):
    return [message["content"] for message in body["messages"]]


def call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': arguments})}\n</tool_call>"


def png():
    PIL.Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def hand_over(page, event, name, data, media_type="image/png"):
    """Pastes or drops a file."""
    script = """([event, name, bytes, type]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], name, {type}));
        const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
        document.body.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, options));
    }"""
    page.evaluate(script, [event, name, list(data), media_type])


def test_the_files_come_under_a_strict_policy():
    with scripted([]) as model, serving(model) as url, httpx.Client(base_url=url) as client:
        policy = client.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert client.get("/playground/main.js").headers["content-type"].startswith("text/javascript")
        for name in ("nothing.js", "__init__.py", "..%2F__init__.py"):
            assert client.get(f"/playground/{name}").status_code == 404


def test_a_chat_carries_its_history_and_settings_until_a_new_one(visit):
    page = visit(scripted(["Bonjour 🪚", "Very well, thank you.", "Hello."]))
    expect(page.locator("#model")).to_have_text("fake · 32,768 tokens of context")
    field(page, "System prompt").fill("Be brief.")
    assert "temperature" not in say(page, "Hi")
    field(page, "Temperature").fill("0,5")
    field(page, "Token limit").fill("9")
    field(page, "Message").fill("How are")
    field(page, "Message").press("Shift+Enter")
    page.keyboard.type("you?")
    body = request_of(page, button(page, "Send").click)
    assert contents(body) == ["Be brief.", "Hi", "Bonjour 🪚", "How are\nyou?"]
    assert (body["temperature"], body["max_completion_tokens"]) == (0.5, 9)
    expect(page.locator(".reply").last).to_contain_text("Very wellCut off")
    expect(field(page, "Message")).to_be_focused()
    figures = r"0 forced0 drafted9 sampled[1-9]\d+ of \d+ cached[\d.]+ tokens/s[\d.]+ s to first token"
    expect(field(page, "Figures").last).to_have_text(re.compile(figures))
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert contents(say(page, "Again")) == ["Be brief.", "Again"]


def test_stopping_keeps_what_was_written(visit):
    model, resume = pausing(["Once upon a time", "Yes."], after=4)
    page = visit(model)
    begin(page, "A story")
    expect(page.locator(".reply .text")).to_have_text("Once")
    begin(page, "Too soon")
    button(page, "Stop").click()
    expect(page.locator(".reply")).to_contain_text("Stopped.")
    expect(field(page, "Message")).to_have_value("Too soon")
    resume.set()
    assert contents(say(page, "Go on")) == ["A story", "Once", "Go on"]


def test_a_reply_under_way_does_not_reach_a_new_chat(visit):
    model, resume = pausing(["Once upon a time", "Yes."], after=4)
    page = visit(model)
    begin(page, "A story")
    expect(page.locator(".reply .text")).to_have_text("Once")
    button(page, "New chat").click()
    resume.set()
    assert contents(say(page, "Hi")) == ["Hi"]
    expect(page.locator("article .text")).to_have_text(["Hi", "Yes."])


def test_stopping_before_the_first_word_gives_the_message_back(visit):
    model, resume = pausing(["Late"], after=0)
    page = visit(model)
    begin(page, "Hi")
    page.keyboard.press("Escape")
    expect(field(page, "Message")).to_have_value("Hi")
    expect(page.locator("article")).to_have_count(0)
    resume.set()


def test_an_object_fills_in_as_it_is_written(visit):
    model, resume = pausing(['{"name": "Ada Moreau", "age": 36}'], after=len('{"name": "Ada Mor'))
    page = visit(model)
    field(page, "Schema").fill("\ufeff" + PERSON)
    begin(page, "Who?")
    expect(page.locator(".value dd")).to_have_text([re.compile("^Ada")])
    expect(page.get_by_text("Fits the schema")).to_have_count(0)
    resume.set()
    expect(page.get_by_text("Fits the schema")).to_be_visible()
    expect(page.locator(".value dt, .value dd")).to_have_text(["name", "Ada Moreau", "age", "36"])
    expect(page.locator(".card pre")).to_have_text('{"name": "Ada Moreau", "age": 36}')
    expect(page.locator("li.forced")).to_have_text(re.compile(r"^[1-9]\d* forced"))


def test_a_value_is_drawn_the_same_however_it_is_cut(visit):
    page = visit(scripted([]))
    text = r'{"2": [1.5e+3, "\u00e9\ud83e\ude9a\n\"\\", [], {"": null}], "1": 12345678901234567891, "__proto__": "]"}'
    script = """async (text) => {
        const {ValueView} = await import("./playground/value.js");
        const draw = (pieces) => {
            const view = new ValueView();
            pieces.forEach((piece) => view.add(piece));
            view.finish();
            return view.node;
        };
        const cuts = [...text].map((_, at) => draw([text.slice(0, at), text.slice(at)]));
        return [
            [...cuts, draw([...text])].every((node) => node.isEqualNode(cuts[0])),
            [...cuts[0].querySelectorAll("dt, span")].map((node) => node.textContent),
            draw(["[".repeat(5000)]).textContent.length,
        ];
    }"""
    same, leaves, too_deep = page.evaluate(script, text)
    assert same and too_deep == 5000 - 64
    assert leaves == ["2", "1.5e+3", 'é🪚\n"\\', "", "null", "1", "12345678901234567891", "__proto__", "]"]


def test_an_object_that_fails_or_is_cut_short_is_not_said_to_fit(visit):
    page = visit(scripted(["[1, 2, 1]", '{"name": "Ada Moreau", "age": 36}']))
    items = {"type": "integer", "minimum": 1, "maximum": 2}
    field(page, "Schema").fill(json.dumps({"type": "array", "items": items, "uniqueItems": True, "minItems": 3}))
    say(page, "Three different numbers")
    expect(page.locator(".reply .problem")).to_have_text(re.compile("^Not valid: .*uniqueItems"))
    field(page, "Schema").fill(PERSON)
    field(page, "Token limit").fill("13")
    say(page, "Who?")
    expect(page.locator(".reply .problem").last).to_contain_text("Cut off")
    expect(page.get_by_text("Fits the schema")).to_have_count(0)


def test_overruled_fields_are_named(visit):
    page = visit(overruling(scripted(['{"name": "Ada", "age": 36}', call(age=3)]), "/age"))
    field(page, "Schema").fill(PERSON)
    say(page, "Who?")
    expect(page.locator(".reply > .hint")).to_have_text("The schema overruled the model at: /age")
    field(page, "Schema").fill("")
    field(page, "Tools").fill(TOOLS)
    say(page, "Tides?")
    expect(page.locator(".call .hint")).to_have_text("The schema overruled the model at: /age")


def test_the_source_of_each_field_is_highlighted(visit):
    first = {"a/b": [7, {"who": "Ada"}, ["Ada 🪚 Lyon"]], "made up": "Paris", "odd": MARKUP}
    page = visit(scripted([json.dumps(first, ensure_ascii=False), '{"city": "Lyon", "who": "Bo"}']))
    field(page, "System prompt").fill("Ada")
    field(page, "Schema").fill('{"type": "object"}')
    say(page, text := f"👩‍🔧𠮷 Ada 🪚 Lyon {MARKUP}.")
    expect(page.locator("mark")).to_have_text(["Ada", " 🪚 Lyon", MARKUP])
    expect(page.locator(".sourced")).to_have_text(["Ada", "Ada 🪚 Lyon", MARKUP])
    page.locator(".sourced").nth(1).hover()
    expect(page.locator("mark.lit")).to_have_text(["Ada", " 🪚 Lyon"])
    page.mouse.move(0, 0)
    field(page, "System prompt").fill("")
    say(page, "And Bo?")
    expect(page.locator("mark")).to_have_text(["Lyon", "Bo"])
    page.locator(".sourced").first.focus()
    expect(page.locator("mark.lit")).to_have_text(["Ada"])
    expect(page.locator(".user .text")).to_have_text([text, "And Bo?"])


def test_a_call_quotes_the_user_and_a_value_quotes_the_result(visit):
    page = visit(scripted([call(port="Brest"), '{"name": "noon", "age": 1}']))
    field(page, "Tools").fill(TOOLS.replace("true", '{"x-quote": true}'))
    field(page, "Schema").fill(PERSON)
    say(page, "Tides in Brest?")
    expect(page.locator(".user mark")).to_have_text(["Brest"])
    field(page, "Result").fill("High at noon")
    request_of(page, button(page, "Continue").click)
    expect(page.locator("mark")).to_have_text(["noon"])


def test_a_wrong_setting_is_marked_and_the_message_is_kept(visit):
    page = visit(scripted([]))
    for label, text, problem in [
        ("Schema", '{\n"type": "string",\n}', "not JSON.*line 3"),
        ("Schema", "[]", "is a JSON object"),
        ("Schema", '{"type": "strng"}', "strng"),
        ("Tools", "{}", "JSON list"),
        ("Tools", '[{"type": "function", "function": {"name": "a b"}}]', "name must be"),
        ("Temperature", "warm", "must be a number"),
        ("Token limit", "0", "must be a whole number"),
    ]:
        field(page, label).fill(text)
        begin(page, "Hi")
        expect(field(page, label)).to_have_accessible_description(re.compile(problem))
        expect(field(page, label)).to_be_focused()
        expect(field(page, "Message")).to_have_value("Hi")
        field(page, label).fill("")
    expect(page.locator("[aria-invalid=true], article")).to_have_count(0)


def test_every_example_is_taken_by_the_server(visit):
    page = visit(scripted([""] * 4))
    field(page, "Token limit").fill("3")
    for starter in page.locator("#starters button").all():
        starter.click()
        body = request_of(page, button(page, "Send").click)
        assert ("tools" in body) != ("response_format" in body)
        expect(field(page, "Figures")).to_be_visible()
        button(page, "New chat").click()
    field(page, "Schema examples").select_option(label="Classify a review")
    assert "stars" in json.loads(field(page, "Schema").input_value())["properties"]
    field(page, "Schema").fill(PERSON)
    page.once("dialog", lambda question: question.dismiss())
    button(page, "Make a list").click()
    expect(field(page, "Schema")).to_have_value(PERSON)


def test_the_user_plays_the_tools(visit):
    page = visit(scripted([call(port="Brest") + "\n" + call(port="Cork"), "High at noon."], context=2048))
    field(page, "Tools").fill(TOOLS)
    say(page, "Tides?")
    cards = page.get_by_role("group", name="Call to tide")
    expect(cards.locator("dd")).to_have_text(["Brest", "Cork"])
    expect(field(cards.first, "Result")).to_be_focused()
    begin(page, "Well?")
    expect(page.get_by_role("alert")).to_contain_text("waiting for its tool calls")
    field(cards.first, "Result").fill("noon")
    cards.last.get_by_role("textbox").fill("long " * 500)
    request_of(page, button(page, "Continue").click)
    expect(page.get_by_role("alert")).to_contain_text("context")
    cards.last.get_by_role("textbox").fill("dusk")
    _, asked, *results = request_of(page, button(page, "Continue").click)["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [(result["tool_call_id"], result["content"]) for result in results] == [(ids[0], "noon"), (ids[1], "dusk")]
    expect(page.locator(".reply .text").last).to_have_text("High at noon.")
    expect(cards.locator(".result, textarea")).to_have_text(["noon", "dusk"])
    expect(cards.get_by_role("textbox")).to_have_count(0)
    expect(field(page, "Message")).to_have_value("Well?")


def test_a_call_that_is_cut_short_stays_out_of_the_history(visit):
    page = visit(scripted([call(port="Brest" * 20), "Yes."]))
    field(page, "Tools").fill(TOOLS)
    field(page, "Token limit").fill("70")
    say(page, "Tides?")
    expect(page.locator(".call")).to_contain_text("cut short")
    assert "tool_calls" not in say(page, "Still there?")["messages"][1]


def test_images_are_picked_pasted_and_dropped(visit):
    page = visit(fake_model(script_writers(["Red."]), CHATML, context=4096, see=lambda image: [0]))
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
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png()).decode()}"}}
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


def test_a_key_is_asked_for_when_the_server_wants_one(visit):
    page = visit(scripted(["Welcome."]), api_key="sesame")
    expect(field(page, "API key")).to_be_focused()
    say(page, "Hi")
    for key, problem in [("barley", "wrong"), ("sésame", "ASCII"), ("sesame", "^$")]:
        field(page, "API key").fill(key)
        button(page, "Use key").click()
        expect(page.locator("#notice")).to_have_text(re.compile(problem))
    expect(field(page, "API key")).to_be_hidden()
    assert contents(request_of(page, lambda: page.keyboard.press("Enter"))) == ["Hi"]
    expect(page.locator(".reply .text")).to_have_text("Welcome.")


def test_a_failure_gives_the_message_back_and_leaves_the_history_alone(visit):
    page = visit(scripted(["Hello."]))
    begun = 'data: {"choices": [{"delta": {"content": "Hel"}}]}\n\n: keep-alive\n\n'
    for answer, problem in [
        (lambda route: route.fulfill(body=begun + 'data: {"error": {"message": "it broke"}}\n\n'), "it broke"),
        (lambda route: route.fulfill(body=begun), "closed before"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "status 502"),
        (lambda route: route.abort(), "cannot be reached"),
    ]:
        page.route("**/v1/chat/completions", answer, times=1)
        say(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text(problem)
        expect(field(page, "Message")).to_have_value("Hi")
    assert contents(say(page, "Hi")) == ["Hi"]
    expect(page.locator("article .text")).to_have_text(["Hi", "Hello."])
    expect(page.get_by_role("alert")).to_be_hidden()


def test_markup_stays_text_and_nothing_is_wider_than_a_phone(visit):
    text = MARKUP + "w" * 80
    replies = [f"<think>{text}</think>{text}", call(**{text: text}), json.dumps({text: [{text: text}]})]
    page = visit(scripted(replies, chat_template=THINKER), PHONE, name=text)

    def configure(label, value):
        expect(field(page, label)).to_be_hidden()
        button(page, "Settings").click()
        field(page, label).fill(value)
        assert not page.evaluate(overflowing)

    overflowing = """() => [...document.querySelectorAll("html, body, header, #scroller, #dock, #settings, .value")]
        .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id || node.tagName)"""
    say(page, text)
    expect(page.locator(".reasoning pre")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.locator(".reasoning pre")).to_be_visible()
    configure("Tools", TOOLS)
    assert say(page, "Tides?")["messages"][1] == {"role": "assistant", "content": text, "reasoning_content": text}
    configure("Schema", '{"type": "object"}')
    button(page, "Settings").click()
    request_of(page, button(page, "Continue").click)
    expect(page.locator("#log").get_by_text(text, exact=True)).to_have_count(8)
    expect(page.locator("#model")).to_contain_text(text)
    expect(page.locator("#log img, #model img, .text b, pre b, .value b")).to_have_count(0)
    expect(field(page, "Figures").last).to_be_in_viewport()
    assert not page.evaluate(overflowing)
