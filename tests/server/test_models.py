"""A server with several models."""

import asyncio
import gc
import json
import runpy
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import httpx
import pytest
from support.adapters import write_adapter
from support.checkpoints import write_model as write_checkpoint
from support.encoders import imported_bert
from support.fakes import runtime_of
from support.requesting import HELLO, client_of
from support.tiny_models import write_model
from support.vision_checkpoints import write_idefics
from support.waiting import Brake, until

import rabbet
from rabbet._cli import served
from rabbet._cli.app import dispatch
from rabbet._models import store
from rabbet._models.resolve import remove, resolve
from rabbet._server import serve as server
from rabbet._server.settings import Settings
from rabbet.testing import scripted, serve

CHAT = "/v1/chat/completions"
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "pool"))


@pytest.fixture(autouse=True)
def empty_store(monkeypatch, tmp_path, no_other_stores):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))


def birds():
    return {"Org/Owl:Q8_0": scripted(repeat("Hoo"), context=512), "lark": scripted(repeat("Tra"), context=1024)}


def ask(client, model, route=CHAT, **more):
    return client.post(route, json={"model": model, "messages": HELLO, **more})


def said(response):
    return response.json()["model"], response.json()["choices"][0]["message"]["content"]


@pytest.fixture
def paths(tmp_path):
    return [shutil.copy(write_model("plain", tmp_path), tmp_path / f"{name}.gguf") for name in "ab"]


def test_the_request_chooses_the_model():
    client = client_of(rabbet.ModelPool(birds()))
    assert [said(ask(client, name)) for name in ("lark", "owl")] == [("lark", "Tra"), ("Org/Owl:Q8_0", "Hoo")]
    cards = client.get("/v1/models").json()["data"]
    assert [(card["id"], card["meta"]["context"]) for card in cards] == [("Org/Owl:Q8_0", 512), ("lark", 1024)]
    assert [client.get(f"/v1/models/{card['id']}").json() for card in cards] == cards
    assert client.post("/v1/gbnf", json={"schema": {"type": "null"}}).is_success


def test_with_several_models_any_other_name_is_a_404_that_lists_them(paths):
    client = client_of(rabbet.ModelPool(birds()))
    for name in ("gpt-4o", str(paths[0]), "HuggingFaceTB/SmolLM2-135M-Instruct", "\ud800", "x" * 100_000):
        response = client.post(CHAT, content=json.dumps({"model": name, "messages": HELLO}))
        error = response.json()["error"]
        assert (response.status_code, error["code"], error["param"]) == (404, "model_not_found", "model")
        assert "Org/Owl:Q8_0, lark" in error["message"] and len(error["message"]) < 200
    assert client.get("/v1/models/gpt-4o").status_code == 404
    for name, cause in ((None, "model is required"), (["lark"], "model must be a string")):
        response = ask(client, name)
        assert response.status_code == 400 and cause in response.text


def test_with_one_model_any_name_will_do():
    client = client_of(rabbet.ModelPool({"owl": scripted(repeat("Hoo"))}))
    assert {said(ask(client, name)) for name in ("gpt-4o", "", None, 5)} == {("owl", "Hoo")}


def test_the_remote_backend_picks_one_of_several():
    with serve(birds(), api_key="sesame") as url:
        with rabbet.load(url, name="lark", api_key="sesame") as model:
            assert (model.chat().send("Hi").text, model.capabilities["context"]) == ("Tra", 1024)
        with pytest.raises(rabbet.ModelError, match="Org/Owl:Q8_0, lark: say which"):
            rabbet.load(url, api_key="sesame")
        with pytest.raises(rabbet.ModelError, match="it has no model 'wren'"):
            rabbet.load(url, name="wren", api_key="sesame")
        with rabbet.load(url, name="owl", api_key="sesame") as model:
            assert model.chat().send("Hi").text == "Hoo"


def test_without_a_name_the_only_model_of_the_right_kind_answers(tmp_path):
    with rabbet.ModelPool({"bert": imported_bert(tmp_path), "owl": scripted(repeat("Hoo"))}, threads=1) as pool:
        client = client_of(pool)
        assert said(ask(client, None)) == ("owl", "Hoo")
        refused = ask(client, "bert")
        assert refused.status_code == 400 and not pool.describe()["bert"]["loaded"]
        assert "bert is an embedding model, and this route needs a chat model: name one of owl" in refused.text
        with serve(pool) as url, rabbet.load(url) as remote:
            assert remote.chat().send("Hi").text == "Hoo"


def test_an_adapter_is_listed_and_chosen_like_a_model(tmp_path):
    adapter = write_adapter(tmp_path / "lora", base := write_checkpoint(tmp_path / "base"))
    models = {"base": {"model": base, "adapters": {"sql": adapter}}, "owl": scripted([])}
    with rabbet.ModelPool(models, memory=1 << 30, threads=1, context=128) as pool:
        cards = (client := client_of(pool)).get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("base", None), ("sql", "base"), ("owl", None)]

        def answer(model, **more):
            reply = ask(client, model, max_tokens=1, temperature=0, logprobs=True, cache_prompt=False, **more).json()
            return reply["model"], reply["choices"][0]["logprobs"]

        assert answer("sql") == ("sql", answer("base", adapter="sql")[1]) != ("sql", answer("base")[1])
        assert ask(client, "sql", adapter="other").status_code == 400
        assert "among base, owl (adapters: sql)" in ask(client, "legal").json()["error"]["message"]
    with pytest.raises(rabbet.InvalidRequest, match="owl is taken"):
        client_of(rabbet.ModelPool(models | {"base": models["base"] | {"adapters": {"owl": adapter}}}))


def test_mixed_requests_all_succeed_with_memory_for_two_of_three_models(tmp_path, paths):
    """The benchmark, on tiny models."""
    vision = write_idefics(tmp_path / "vlm")
    models = {"text": paths[0], "vision": vision, "embedding": imported_bert(tmp_path / "bert")}
    probe = rabbet.ModelPool(models, context=1024)
    least = [probe._budget._least_size(member.demand)[0].total() for member in probe._members.values()]
    with (
        rabbet.ModelPool(models, memory=sum(least) - min(least) // 2, context=1024, threads=1) as pool,
        serve(pool) as url,
    ):
        report = BENCHMARK["send_all"](url, requests=20, clients=4)
    assert (report["succeeded"], report["problems"]) == (20, []) and report["most_loaded"] <= 2


def test_a_model_that_no_longer_loads_fails_alone_and_shows_no_folder(paths):
    with rabbet.ModelPool(paths, threads=1, context=256) as pool:
        paths[0].write_bytes(b"GGUF")
        failed = ask(client := client_of(pool), "a")
        assert failed.status_code == 500 and "cannot load a: a.gguf" in failed.text
        assert str(paths[0].parent) not in failed.text and ask(client, "b", max_tokens=1).is_success


@pytest.mark.parametrize("option", ["chat_template", "dialect", "projector"])
def test_a_model_s_other_files_show_no_folder_either(paths, tmp_path, option):
    (file := tmp_path / "own").write_text("{}" if option == "dialect" else "{{ messages[0].content }}")
    with rabbet.ModelPool({"a": {"model": paths[0], option: str(file)}}, threads=1, context=256) as pool:
        file.unlink()
        failed = ask(client_of(pool), "a")
    assert failed.status_code == 500 and "own" in failed.text and str(tmp_path) not in failed.text


def test_a_model_that_is_gone_suggests_no_folder_of_the_machine(tmp_path):
    first, second = (write_checkpoint(tmp_path / f"a-long-name-for-a-tuned-model-{run}") for run in "12")
    resolve(second)
    with rabbet.ModelPool({"a": first}, threads=1, context=128) as pool:
        remove(str(first))
        failed = ask(client_of(pool), "a")
    assert "is missing" in failed.text and str(tmp_path) not in failed.text


def test_a_store_that_can_no_longer_be_read_keeps_its_models_and_its_folder_to_itself(tmp_path):
    for name in ("owl", "lark"):
        resolve(write_checkpoint(tmp_path / name))
    client = client_of(rabbet.ModelPool())
    next(store.root().glob("*/entry.json")).write_text('{"format": 99}')
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["lark", "owl"]
    assert "among lark, owl" in ask(client, "wren").text


def test_looking_for_new_models_holds_up_no_reply(monkeypatch):
    def refresh():
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        looked.append(True)

    pool, looked = rabbet.ModelPool(), []
    monkeypatch.setattr(pool, "refresh", refresh)
    assert client_of(pool).get("/v1/models").is_success and len(looked) == 1
    unknown = client_of(pool).post("/v1/embeddings", json={"model": "wren", "input": "Hi"})
    assert unknown.status_code == 404 and len(looked) == 2


def test_the_model_that_was_loaded_at_the_start_can_be_freed(paths, monkeypatch):
    def announce():
        with pool.use("a") as model:
            vocabularies.append(weakref.ref(runtime_of(model).vocabulary))
            assert any(each is model for each in gc.get_objects())  # which leaves out what is frozen

    pool, vocabularies = rabbet.ModelPool(paths[:1], threads=1, context=128), []
    monkeypatch.setattr(server.DrainingServer, "run", lambda *_: None)
    monkeypatch.setattr(server.logging, "basicConfig", lambda **_: None)
    server.serve(pool, Settings(), None, announce)
    assert [vocabulary() for vocabulary in vocabularies] == [None]


def test_a_reply_keeps_its_model_and_a_hang_up_leaves_the_queue(paths):
    probe = rabbet.ModelPool(paths)
    memory = int(1.5 * probe._budget._least_size(probe._members["a"].demand)[0].total())
    with (
        rabbet.ModelPool(paths, memory=memory, threads=1) as pool,
        serve(pool) as url,
        httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(2) as threads,
    ):
        with pool.use("a") as model:
            model.backend._engine.runtime.batches = []
            brake = Brake(model, 0)
        first = threads.submit(ask, client, "a", max_tokens=1)
        assert brake.holding.wait(30)
        with pytest.raises(httpx.ReadTimeout):
            client.post(CHAT, json={"model": "b", "messages": HELLO}, timeout=0.1)
        until(lambda: not pool._scheduler._waiting)
        second = threads.submit(ask, client, "b", max_tokens=1)
        until(lambda: pool._scheduler._waiting)
        assert [card["meta"]["loaded"] for card in client.get("/v1/models").json()["data"]] == [True, False]
        brake.release()
        assert (first.result().json()["model"], second.result().json()["model"]) == ("a", "b")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `rabbet serve` up to where it would serve. Gives its models, or its error."""
    opened = []
    monkeypatch.setattr(server, "serve", lambda models, *_: opened.append(models))
    monkeypatch.setattr(server, "keep_heap_small", lambda: None)
    return lambda *words: capsys.readouterr().err if dispatch(["serve", "--port=0", *map(str, words)]) else opened.pop()


def test_the_command_takes_several_models_and_names(command, paths):
    pool = command(paths[0], f"gpt-4o={paths[1]}", "--context=300", "--memory=64G")
    assert {name: facts["context"] for name, facts in pool.describe().items()} == {"a": 300, "gpt-4o": 300}
    assert pool._budget.limits.total() < (64 << 30) - served._FOR_REQUESTS


def test_a_path_with_an_equals_sign_is_no_name():
    arguments = ["~/runs/lr=0.1/a.gguf", "./lr=0.2/b.gguf"]
    assert served.name_models(arguments, None) == dict(zip("ab", arguments, strict=True))


def test_the_command_gives_adapters_to_the_first_model(command, paths, tmp_path):
    adapter = write_adapter(tmp_path / "lora", base := write_checkpoint(tmp_path / "base"))
    pool = command(base, paths[0], f"--adapter=sql={adapter}", "--context=128")
    assert [facts["adapters"] for facts in pool.describe().values()] == [("sql",), ()]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a.gguf", "b.gguf", "--chat-template=t.jinja"], "--chat-template is for one model"),
        (["a.gguf", "b.gguf", "--name=owl"], "--name is for one model"),
        (["x/a.gguf", "y/a.gguf"], "write NAME=MODEL"),
        (["owl=http://localhost:1/v1"], "takes no URL"),
        (["a.gguf", "--memory=10M"], "--memory leaves nothing"),
        (["a.gguf", "--script=s.json"], "--script takes the place"),
        (["--script=s.json", "--threads=1"], "--threads is for a real model"),
        (["--script=s.json"], "cannot read the script"),
        ([], "no model to serve"),
    ],
)
def test_the_command_s_mistakes(command, words, cause):
    assert cause in command(*words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_starts_over_and_can_hold_several_models(command, tmp_path, encoding):
    (script := tmp_path / "script.json").write_text('["Oui", "Sûr"]', encoding)
    client = client_of(command(f"--script={script}"))
    assert [said(ask(client, "any"))[1] for _ in range(3)] == ["Oui", "Sûr", "Oui"]
    script.write_text('{"yes": ["Oui"], "no": ["Non"]}', encoding)
    assert said(ask(client_of(command(f"--script={script}")), "no")) == ("no", "Non")


@pytest.mark.parametrize("text", [b"[]", b"{}", b'[{"a": 1}]', b'{"a": "b"}', b"Hello", b'["\xe9"]'])
def test_a_bad_script_is_refused(command, tmp_path, text):
    (script := tmp_path / "script.json").write_bytes(text)
    assert f"the script {script} " in command(f"--script={script}")
