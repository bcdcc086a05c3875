"""Stop, double clicks, and a server that fails or comes back."""

import re

from playwright.sync_api import expect
from support.browsing import (
    BEGUN,
    COMPLETIONS,
    PHONE,
    attach,
    begin,
    button,
    contents,
    field,
    pausing,
    png,
    request_of,
    say,
    seeing,
    texts,
    use_key,
)

from rabbet.testing import scripted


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


def test_double_clicks_and_spaces_neither_stop_nor_send(visit):
    model, resume = pausing(["Once upon a time"], after=4)
    page = visit(model)
    field(page, "Message").fill("A story")
    button(page, "Send").dblclick()
    page.keyboard.type(" and then")
    expect(field(page, "Message")).to_have_value(" and then")
    texts(page).to_have_text(["A story", "Once"])
    expect(button(page, "Stop")).to_be_visible()
    box = button(page, "Stop").bounding_box()
    button(page, "Stop").dblclick()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)  # as one that comes too late
    page.keyboard.type(" more")
    expect(field(page, "Message")).to_have_value(" and then more")
    expect(page.locator(".reply")).to_contain_text("Stopped.")
    texts(page).to_have_text(["A story", "Once"])
    resume.set()


def test_pressing_send_and_stop_by_keyboard_returns_to_the_message(visit):
    model, resume = pausing(["Once upon a time"], after=4)
    page = visit(model, PHONE)
    field(page, "Message").fill("A story")
    place = button(page, "Send").bounding_box()
    for name in ("Send", "Stop"):
        button(page, name).press("Space")
        texts(page).to_have_text(["A story", "Once"])
        expect(field(page, "Message")).to_be_focused()
        assert button(page, "Send").bounding_box() == place
    resume.set()


def test_a_server_that_stops_in_mid_reply_leaves_the_text_and_the_draft(visit, server):
    model, _ = pausing(["Once" + " upon a time" * 300], after=4, patience=0.05)
    page = visit(model, drain=0)
    begin(page, "A story")
    expect(reply := page.locator(".reply")).to_contain_text("Once")
    field(page, "Message").fill("A draft")
    server.stop()
    expect(reply).to_have_text(re.compile("Once.*Broke off"))
    written = reply.locator(".text").text_content()
    request_of(page, button(page, "Try again").click)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    texts(page).to_have_text(["A story", written])
    server.start(scripted(["The end."]))
    assert contents(request_of(page, button(page, "Try again").click)) == ["A story"]
    texts(page).to_have_text(["A story", "The end."])
    expect(field(page, "Message")).to_have_value("A draft")


def test_a_reply_that_broke_off_is_part_of_the_history(visit):
    page = visit(scripted(["Hello."]))
    for body, problem in [
        (BEGUN + 'data: {"error": {"message": "it broke"}}\n\n', "it broke"),
        (BEGUN, "closed before"),
    ]:
        answer = {"body": body, "content_type": "text/event-stream"}
        page.route(COMPLETIONS, lambda route, _, answer=answer: route.fulfill(**answer), times=1)
        say(page, "Hi")
        expect(page.locator(".reply").last).to_contain_text(problem)
        expect(field(page, "Message")).to_have_value("")
    assert contents(say(page, "Go on")) == ["Hi", "Hel", "Hi", "Hel", "Go on"]
    expect(button(page, "Try again")).to_have_count(0)


def test_a_failure_before_the_first_word_gives_the_message_back(visit):
    page = visit(scripted(["Hello."]))
    for answer, problem in [
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "status 502"),
        (lambda route: route.abort(), "cannot be reached"),
    ]:
        page.route(COMPLETIONS, answer, times=1)
        say(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text(problem)
        expect(field(page, "Message")).to_have_value("Hi")
    assert contents(say(page, "Hi")) == ["Hi"]
    texts(page).to_have_text(["Hi", "Hello."])
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_unanswered_question_is_never_joined_to_the_draft(visit):
    page, held = visit(seeing(["Yes."])), []
    page.route(COMPLETIONS, lambda route: held.append(route), times=1)
    attach(page, red=png())
    begin(page, "A question")
    page.keyboard.type("A draft")
    expect(page.locator(".reply")).to_have_count(1)
    while not held:
        page.wait_for_timeout(10)
    held[0].abort()
    button(page, "Edit").click()
    expect(page.get_by_role("alert")).to_contain_text("your draft first")
    assert contents(request_of(page, button(page, "Send").click)) == ["A draft"]
    texts(page).to_have_text(["A question", "A draft", "Yes."])
    button(page, "Edit").click()
    expect(field(page, "Message")).to_have_value("A question")
    expect(page.locator("#attachments").get_by_alt_text("red.png")).to_be_visible()
    texts(page).to_have_text(["A draft", "Yes."])


def test_the_page_follows_a_restart_with_another_model_or_key(visit, server):
    page = visit(scripted([]), name="blind", script="setTimeout = (wait => (f, ms) => wait(f, ms / 10))(setTimeout)")
    server.stop()
    expect(page.locator("#model")).to_have_text("blind · not connected")
    server.start(seeing([]), name="sighted")
    expect(page.locator("#model")).to_have_text("sighted · 4,096 tokens of context")
    expect(button(page, "Attach image")).to_be_enabled()
    server.start(scripted([]), name="locked", api_key="sesame")
    expect(field(page, "API key")).to_be_visible()
    expect(field(page, "Message")).to_be_focused()
    use_key(page, "sesame")
    expect(page.locator("#model")).to_contain_text("locked")
    expect(button(page, "Attach image")).to_be_disabled()
