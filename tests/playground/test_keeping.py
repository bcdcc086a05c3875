"""What outlives a reload, and New chat."""

import json

import pytest
from playwright.sync_api import expect
from support.browsing import (
    PERSON,
    THINKER,
    TOOLS,
    attach,
    begin,
    button,
    call,
    contents,
    field,
    image_part,
    pausing,
    png,
    request_of,
    say,
    seeing,
    texts,
    use_key,
)
from support.fakes import overruling

from rabbet.testing import scripted

OFF = """for (const name of ["sessionStorage", "localStorage", "indexedDB"]) {
    Object.defineProperty(window, name, {get() { throw new DOMException("Access is denied.", "SecurityError"); }});
}"""
FULL = """for (const storage of [sessionStorage, localStorage]) {
    for (let size = 1 << 23; size; ) {
        try { storage.setItem(storage.length, "x".repeat(size)); } catch { size >>= 1; }
    }
}"""
STORED_PICTURES = """async () => {
    const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const database = await result(indexedDB.open("rabbet-playground"));
    return result(database.transaction("pictures").objectStore("pictures").count());
}"""


def reload(page):
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()


def wait_until(page, script, expected=True):
    for _ in range(400):
        if page.evaluate(script) == expected:
            return
        page.wait_for_timeout(50)
    assert page.evaluate(script) == expected


def test_a_reload_keeps_everything(visit):
    calls = call(port="Brest") + "\n" + call(port="Cork")
    replies = ['<think>Hm.</think>{"name": "Ada", "age": 12345678901234567891}', calls, '{"name": "noon", "age": 1}']
    page = visit(overruling(seeing(replies, THINKER), "/age"))
    typed = {"System prompt": "Be brief.", "Temperature": "0,5", "Token limit": "900", "Schema": PERSON, "Tools": TOOLS}
    for label, text in typed.items():
        field(page, label).fill(text)
    attach(page, sent=png())
    say(page, "Who is Ada?")
    field(page, "Tool choice").select_option(label="Required: one call or more")
    before = say(page, "Tides?")
    field(page, "Result").first.fill("High at noon")
    attach(page, large=png("blue", padded_to=4 << 20))  # more than sessionStorage holds
    wait_until(page, STORED_PICTURES, 2)
    shown = page.locator("#log").inner_html()
    field(page, "Message").fill("A draft\n🪚")
    reload(page)
    for label, text in {**typed, "Message": "A draft\n🪚", "Tool choice": '"required"'}.items():
        expect(field(page, label)).to_have_value(text)
    expect(page.locator("#attachments").get_by_alt_text("large.png")).to_have_js_property("naturalWidth", 8)
    assert page.locator("#log").inner_html() == shown
    after = request_of(page, button(page, "Continue").click)
    assert after["messages"][:-3] == before["messages"] and contents(after)[-2:] == ["High at noon", ""]
    shown = page.locator("#log").inner_html()
    reload(page)
    expect(page.locator("mark")).to_have_text(["noon"])
    assert page.locator("#log").inner_html() == shown


@pytest.mark.parametrize(("written", "history"), [("Once", ["A story", "Once"]), ("", [])])
def test_a_reload_in_mid_reply_keeps_the_question_and_the_text_so_far(visit, written, history):
    model, resume = pausing(["Once upon a time"] * 2, after=len(written))
    page = visit(model)
    begin(page, "A story")
    texts(page).to_have_text(["A story", written])
    page.keyboard.type("A draft")
    reload(page)
    texts(page).to_have_text(history or ["A story"])
    expect(button(page, "Try again")).to_be_visible()
    resume.set()
    assert contents(request_of(page, button(page, "Send").click)) == [*history, "A draft"]


def test_each_tab_keeps_its_own_and_a_new_one_takes_the_latest_settings(visit):
    first = visit(scripted(["One.", "Two.", "Three."]))
    field(first, "System prompt").fill("First")
    say(first, "1")
    wait_until(first, "() => JSON.stringify(localStorage).includes('First')")
    second = visit()
    assert contents(say(second, "2")) == ["First", "2"]
    field(second, "System prompt").fill("Second")
    reload(second)
    reload(first)
    assert contents(say(first, "3")) == ["First", "1", "One.", "3"]
    reload(first)
    texts(second).to_have_text(["2", "Two."])
    expect(field(second, "System prompt")).to_have_value("Second")
    assert "Second" in first.evaluate("() => JSON.stringify(localStorage)")


def test_a_picture_is_stored_only_while_a_tab_holds_it(visit):
    page = visit(seeing([]))
    attach(page, red=png())
    wait_until(page, STORED_PICTURES, 1)
    with page.expect_popup() as opened:  # which copies the tab's storage, as Duplicate does
        page.evaluate("() => void open(location.href)")
    expect(opened.value.get_by_alt_text("red.png")).to_be_visible()
    button(page, "Remove red.png").click()
    wait_until(page, STORED_PICTURES, 0)
    opened.value.evaluate("() => dispatchEvent(new Event('focus'))")
    wait_until(page, STORED_PICTURES, 1)
    opened.value.close()
    visit(script="Date.now = (now => () => now() + 8 * 24 * 3600e3)(Date.now)")
    wait_until(page, STORED_PICTURES, 0)


@pytest.mark.parametrize("script", [OFF, FULL], ids=["off", "full"])
def test_a_reload_keeps_the_text_when_storage_is_off_or_full(visit, script):
    page = visit(scripted(["Hello."]), script=script)
    field(page, "System prompt").fill("Be brief.")
    say(page, "Hi")
    field(page, "Message").fill("A draft")
    reload(page)
    assert contents(request_of(page, button(page, "Send").click)) == ["Be brief.", "Hi", "Hello.", "A draft"]


def test_the_browser_asks_before_it_loses_a_picture(visit):
    page, asked = visit(seeing([]), script=OFF), []
    page.once("dialog", lambda dialog: asked.append(dialog.type) or dialog.accept())
    field(page, "Message").click()
    attach(page, red=png())
    reload(page)
    expect(page.get_by_role("alert")).to_have_text("The browser did not keep red.png.")
    assert asked == ["beforeunload"]


def test_what_cannot_be_read_does_not_break_the_page(visit):
    page = visit(scripted(["Hello."]), script="""sessionStorage["rabbet-playground"] = '{"chats": 7}'""")
    expect(page.get_by_role("alert")).to_contain_text("could not be read")
    assert contents(say(page, "Hi")) == ["Hi"]


def test_the_key_is_kept_nowhere(visit):
    page = visit(scripted(["Hello."]), api_key="sesame")
    use_key(page, "sesame")
    say(page, "Hi")
    expect(field(page, "API key")).to_have_value("")
    reload(page)
    texts(page).to_have_text(["Hi", "Hello."])
    expect(field(page, "API key")).to_be_focused()
    kept = page.evaluate("() => JSON.stringify([sessionStorage, localStorage, history.state, location.href])")
    assert "Hello." in kept and "sesame" not in kept + json.dumps(page.context.cookies())


def test_new_chat_can_be_undone(visit):
    page = visit(seeing(["Red.", "Two.", "Yes."]))
    back = button(page, "Back to the previous chat")
    expect(back).to_be_hidden()
    attach(page, red=png())
    say(page, "Colour?")
    for _ in range(2):
        button(page, "New chat").click()
    wait_until(page, STORED_PICTURES, 1)
    reload(page)
    assert contents(say(page, "2")) == ["2"]
    back.dblclick()
    question = [image_part(png()), {"type": "text", "text": "Colour?"}]
    assert contents(say(page, "Sure?")) == [question, "Red.", "Sure?"]
    back.click()
    texts(page).to_have_text(["2", "Two."])
