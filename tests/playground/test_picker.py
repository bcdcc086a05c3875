import re

from playwright.sync_api import expect
from support.browsing import PHONE, button, field, say, seeing, texts

from rabbet import ModelPool
from rabbet.testing import scripted

FAST_CLOCK = "setTimeout = (wait => (f, ms) => wait(f, ms / 10))(setTimeout)"


def test_a_chat_goes_on_with_the_model_that_is_picked(visit):
    page = visit(ModelPool({"blind": scripted(["One."]), "sighted": seeing(["Two.", "Three."])}))
    expect(field(page, "Model").locator("option")).to_have_text(["blind", "sighted"])
    expect(button(page, "Attach image")).to_be_disabled()
    assert say(page, "Hi")["model"] == "blind"
    field(page, "Model").select_option("sighted")
    expect(page.locator("#model-detail")).to_have_text(" · 4,096 tokens of context")
    expect(button(page, "Attach image")).to_be_enabled()
    say(page, "Again")
    page.reload()
    expect(field(page, "Model")).to_have_value("sighted")
    say(page, "More")
    texts(page).to_have_text(["Hi", "One.", "Again", "Two.", "More", "Three."])
    button(page, "Copy as code").click()
    expect(page.locator("#code")).to_contain_text('"model": "sighted"')


def test_only_chat_models_are_offered_and_the_list_is_followed(visit):
    def list_only(**metas):
        page.route(
            "**/v1/models", lambda route: route.fulfill(json={"data": [{"id": k, "meta": v} for k, v in metas.items()]})
        )

    page, long_name = visit(scripted([]), PHONE, script=FAST_CLOCK), "<b>" + "w" * 90
    vectors, cold = {"kind": "embedding", "loaded": True}, {"kind": "chat", "context": None, "loaded": False}
    list_only(vectors=vectors, ranks={"kind": "reranker"}, cold=cold, **{long_name: cold | {"loaded": True}})
    expect(field(page, "Model").locator("option")).to_have_text(["cold", long_name])
    expect(field(page, "Model")).to_have_value(long_name)
    expect(field(page, "Model")).to_be_in_viewport(ratio=1)
    list_only(vectors=vectors, cold=cold)
    expect(page.locator("#model")).to_have_text("cold · loads on first use")
    expect(field(page, "Model")).to_be_hidden()
    list_only(vectors=vectors)
    expect(page.locator("#model")).to_have_text(re.compile("^no chat model"))
