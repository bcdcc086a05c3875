"""OpenAI's batch format."""

import json

import httpx2
import pytest
from support.echo import answer, echo_model
from support.serving import serving

import rabbet
import rabbet.testing
from rabbet import InvalidRequest, Schema
from rabbet._core.errors import RequestFailed

CHAT = "/v1/chat/completions"


def request(name, text="a", url=CHAT, **body):
    asked = {"messages": [{"role": "user", "content": text}]} if url == CHAT else {}
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt", **asked, **body}}


def content(line):
    return line["response"]["body"]["choices"][0]["message"]["content"]


def test_each_body_is_answered_or_refused_as_the_server_does(job):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    requests = [
        request("plain", temperature=None, n=2),
        request("schema", response_format=form),
        request("stop", stop="2"),
        request("guided", guided_choice=["12", "34"]),
        request("text", url="/v1/completions", prompt="a"),
        request("misspelt", respons_format=form),
        request("hot", temperature=-1),
        request("nan", temperature=float("nan")),
        request("unknown", url="/v1/nothing"),
    ]
    job.write(*requests)
    job.finish(model=rabbet.testing.scripted(["12"] * 9))
    with serving(rabbet.testing.scripted(["12"] * 9)) as url, httpx2.Client(base_url=url, trust_env=False) as client:
        for asked, line in zip(requests, job.rows(), strict=True):
            served, response = client.post(asked["url"], content=json.dumps(asked["body"])), line["response"]
            part = "choices" if served.is_success else "error"
            assert (line["custom_id"], response["status_code"]) == (asked["custom_id"], served.status_code)
            assert response["body"][part] == served.json()[part] and (line["error"] is None) == served.is_success
    assert job.progress.failed == 4 and content(job.rows()[0]) == "12"


def test_the_responses_route(job):
    job.write(request("a", url="/v1/responses", input="a"))
    job.finish(model=rabbet.testing.scripted(["Hi"]))
    assert job.rows()[0]["response"]["body"]["output"][0]["content"][0]["text"] == "Hi"


def test_it_goes_on_and_asks_only_for_what_is_new(job):
    job.write(*(request(name, name) for name in "abc"))
    job.finish()
    job.output.write_bytes(job.output.read_bytes()[:-20])
    job.write(request("b", "new"), request("a", "a"), request("c", "c"))
    job.finish()
    assert [(line["custom_id"], content(line)) for line in job.rows()] == [("b", "new"), ("a", "a"), ("c", "c")]
    assert sorted(job.asked) == ["c", "new"] and len({line["id"] for line in job.rows()}) == 3


def test_a_line_that_is_no_request_fails_alone(job):
    bad = [{"method": "GET"}, {"url": "http://localhost/v1/x"}, {"body": "a"}, {"custom_id": "a"}, {"custom_id": None}]
    job.write(request("a"), *(request(n) | each for n, each in enumerate(bad)), request("s", stream=True))
    job.finish()
    causes = ["POST", "a path", "JSON object", "already", "no 'custom_id'", "stream"]
    for cause, line in zip(causes, job.rows()[1:], strict=True):
        assert cause in line["error"]["message"] and line["response"] is None
    assert job.asked == ["a"] and job.progress.failed == 6


def test_a_reply_that_is_cut_off_counts_as_failed(job):
    job.write(request("a"))
    job.before = lambda text, queue: answer(queue, "Once", "length") or True
    job.finish()
    assert job.progress.failed == 1 and content(job.rows()[0]) == "Once"


def test_only_a_backend_that_fails_for_all_stops_the_job(job):
    def failing(texts):
        def before(text, queue):
            if texts(text):
                raise rabbet.BackendError("it broke")

        return echo_model(before)

    job.write(*(request(n, str(n)) for n in range(50)))
    with pytest.raises(rabbet.BackendError, match="it broke"):
        job.finish(model=failing(lambda text: True))
    assert job.rows() == []
    job.finish(model=failing(lambda text: text == "7"))
    assert [line["custom_id"] for line in job.rows() if line["error"]] == [7]


def test_an_outage_in_the_last_rows_marks_none_and_the_model_is_sent_only_rows(job):
    def before(text, queue):
        raise rabbet.BackendError("it broke")

    job.write(request("a", "a"))
    job.finish()
    job.write(request("a", "a"), request("b", "b"))
    job.before = before
    with pytest.raises(rabbet.BackendError, match="it broke"):
        job.finish()
    assert [line["custom_id"] for line in job.rows()] == ["a"] and job.asked == ["b", "a"]


@pytest.mark.parametrize("error", [RequestFailed, rabbet.BackendError])
@pytest.mark.parametrize("texts", ["ab", "ba", "a" + "b" * 20, "b" * 20 + "a"])
def test_a_request_that_always_breaks_the_backend_fails_alone_wherever_it_is(job, error, texts):
    def before(text, queue):
        if text == "b":
            raise error("it broke")

    job.write(*(request(n, text) for n, text in enumerate(texts)))
    job.before = before
    for retry_failed in (False, True):
        job.finish(retry_failed=retry_failed)
        assert [line["response"]["status_code"] for line in job.rows()] == [{"a": 200, "b": 500}[t] for t in texts]
        assert job.progress.failed == texts.count("b") and set(job.asked) == {"a", "b"}


@pytest.mark.parametrize("settings", [{"system": "a"}, {"schema": Schema(True)}, {"options": {"max_tokens": 5}}])
def test_flags_that_a_body_would_override_are_refused(job, settings):
    job.write(request("a"))
    with pytest.raises(InvalidRequest, match=r"give no (system message|schema|max-tokens)$"):
        job.finish(**settings)
