"""The playground, in a real browser, against the real server."""

import json
import re
from contextlib import nullcontext

import httpx
from playwright.sync_api import expect
from support.browsing import (
    MARKUP,
    PERSON,
    PHONE,
    THINKER,
    TOOLS,
    begin,
    button,
    call,
    contents,
    field,
    pausing,
    request_of,
    say,
    use_key,
)
from support.fakes import overruling
from support.serving import serving

from rabbet.testing import scripted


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
    usage = r"0 forced0 drafted9 sampled[1-9]\d+ of \d+ cached[\d.]+ tokens/s[\d.]+ s to first token"
    expect(field(page, "Figures").last).to_have_text(re.compile(usage))
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert contents(say(page, "Again")) == ["Be brief.", "Again"]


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


def test_a_misspelt_schema_or_a_sample_is_refused_and_never_said_to_fit(visit):
    page = visit(scripted(['{"name": "Ada", "age": 36}']))
    for label, text, problem in [
        ("Schema", PERSON.replace("required", "requried"), "requried.*required"),
        ("Schema", '{"properties": {"name": {"type": "string", "maxlength": 2}}}', "maxLength"),
        ("Schema", '{"name": "Ada", "age": 36}', "no JSON Schema"),
        ("Tools", TOOLS.replace("additionalProperties", "additionalproperties"), "additionalProperties"),
    ]:
        field(page, label).fill(text)
        say(page, "Who?")
        expect(field(page, label)).to_have_accessible_description(re.compile(problem))
        expect(field(page, "Message")).to_have_value("Who?")
        expect(page.get_by_text("Fits the schema")).to_have_count(0)
        field(page, label).fill("")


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


def test_the_tool_example_calls_though_the_model_would_rather_talk(visit):
    page = visit(scripted(["It is sunny.", "It rains."]))
    button(page, "Call a tool").click()
    assert request_of(page, button(page, "Send").click)["tool_choice"]["function"] == {"name": "get_weather"}
    field(page.get_by_role("group", name="Call to get_weather"), "Result").fill("rain")
    assert "tool_choice" not in request_of(page, button(page, "Continue").click)
    expect(page.locator(".reply .text").last).to_have_text("It rains.")


def test_the_tool_example_calls_on_a_real_model(visit, model):
    page = visit(nullcontext(model))
    field(page, "Temperature").fill("0")
    button(page, "Call a tool").click()
    button(page, "Send").click()
    expect(field(page, "Result")).to_be_focused(timeout=120_000)
    expect(page.get_by_role("group", name="Call to get_weather").locator("dd")).to_have_text([re.compile("Brest")])


def test_tool_choice_follows_the_tools(visit):
    page = visit(scripted(["No call.", call()]))
    choice = field(page, "Tool choice")
    expect(choice).to_be_disabled()
    field(page, "Tools").fill(TOOLS)
    choice.select_option(label="None: no call")
    assert say(page, "Tides?")["tool_choice"] == "none"
    choice.select_option(label="Call tide")
    for text in (TOOLS[:-5], TOOLS):
        field(page, "Tools").fill(text)
    assert say(page, "Tides?")["tool_choice"] == {"type": "function", "function": {"name": "tide"}}
    field(page, "Tools").fill(TOOLS.replace("tide", "wind"))
    expect(choice.locator(":checked")).to_have_text("Call wind")
    button(page, "New chat").click()
    field(page, "Tools").fill("")
    assert "tool_choice" not in say(page, "Hi")


def test_of_several_calls_only_the_whole_ones_take_results(visit):
    calls = "\n".join([call(port="Brest"), call(port="Cork"), call(port="Oban" * 20)])
    page = visit(scripted([calls, "Done."]))
    field(page, "Tools").fill(TOOLS)
    field(page, "Tool choice").select_option(label="Required: one call or more")
    field(page, "Token limit").fill(str(len(calls) - 60))
    say(page, "Tides?")
    expect(page.locator(".call").nth(2)).to_contain_text("cut short")
    page.keyboard.type("noon")
    begin(page, "Well?")
    page.keyboard.type("dusk")
    _, asked, *results = request_of(page, button(page, "Continue").dblclick)["messages"]
    assert [json.loads(each["function"]["arguments"])["port"] for each in asked["tool_calls"]] == ["Brest", "Cork"]
    assert [result["content"] for result in results] == ["noon", "dusk"]
    expect(page.locator(".reply")).to_have_count(2)


def test_a_call_that_is_cut_short_stays_out_of_the_history(visit):
    page = visit(scripted([call(port="Brest" * 20), "Yes."]))
    field(page, "Tools").fill(TOOLS)
    field(page, "Token limit").fill("70")
    say(page, "Tides?")
    expect(page.locator(".call")).to_contain_text("cut short")
    assert "tool_calls" not in say(page, "Still there?")["messages"][1]


def test_a_key_is_asked_for_when_the_server_wants_one(visit):
    page = visit(scripted(["Welcome."]), api_key="sesame")
    expect(field(page, "API key")).to_be_focused()
    say(page, "Hi")
    for key, problem in [("barley", "wrong"), ("sésame", "ASCII"), ("sesame", "^$")]:
        use_key(page, key)
        expect(page.locator("#notice")).to_have_text(re.compile(problem))
    expect(field(page, "API key")).to_be_hidden()
    assert contents(request_of(page, lambda: page.keyboard.press("Enter"))) == ["Hi"]
    expect(page.locator(".reply .text")).to_have_text("Welcome.")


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
