import asyncio
import base64
import gc
import io
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import PIL.Image
import pytest
import uvicorn
from support.mcp_servers import SCRIPT, call, is_gone
from support.mock_server import call as remote_call
from support.mock_server import error, mock_server, says
from support.waiting import until

import rabbet
from rabbet.testing import scripted

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX's commands and signals")

PIL.Image.new("RGB", (2, 2)).save(_png := io.BytesIO(), "PNG")
PICTURE = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(_png.getvalue()).decode()}


@pytest.fixture(scope="module")
def server():
    with rabbet.mcp(SCRIPT) as started:
        yield started


def result(server, name, /, **arguments):
    """Of one call, after which the chat must go on."""
    with scripted([call(name, **arguments), "Done."]) as model:
        stream = model.chat(tools=[server]).stream("Go.")
        [event] = [event for event in stream if isinstance(event, rabbet.ToolResult)]
    assert stream.reply.text == "Done."
    return event


def value(server, name, /, **arguments):
    return json.loads(result(server, name, **arguments).text)


def words(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"content": words("a", "b")}, "a\nb"),
        ({}, ""),
        ({"structuredContent": {"é": 1}}, '{"é": 1}'),
        ({"content": words('{ "a":1 }'), "structuredContent": {"a": 1}}, '{ "a":1 }'),
        ({"content": words("1", "2"), "structuredContent": {"result": [1, 2]}}, "1\n2"),
        ({"content": words("One row."), "structuredContent": {"rows": [7]}}, 'One row.\n{"rows": [7]}'),
        ({"content": [{"type": "resource", "resource": {"uri": "note://a", "text": "Hi"}}]}, "Hi"),
        ({"content": [{"type": "resource_link", "uri": "note://a", "name": "A"}]}, "A: note://a"),
        ({"content": [PICTURE]}, "[Left out: image/png, which this model cannot read.]"),
    ],
)
def test_results(server, given, shown):
    event = result(server, "give", **given)
    assert (event.text, event.failed) == (shown, False)


def test_a_model_that_sees_gets_the_images(server):
    content = [*words("Look"), PICTURE, PICTURE | {"data": "AAAA"}]
    calls = says(remote_call(json.dumps({"content": content}), "give"), reason="tool_calls")
    with mock_server(calls, says("A dot.")) as mock, rabbet.load(mock.url, capabilities={"images": True}) as model:
        look, image, broken = model.chat(tools=[server]).send("Go.").new_messages[2].content
    assert (look, image.data) == ("Look", _png.getvalue()) and "damaged" in broken


def test_errors_go_to_the_model(server):
    event = result(server, "give", content=words("too deep"), isError=True)
    assert (event.text, event.failed) == ("Error: too deep", True)
    event = result(server, "refuse")
    assert event.failed and event.text.endswith("failed: no such port")


def test_a_call_that_is_denied_is_not_sent(server):
    pid = value(server, "facts")["pid"]
    reply = scripted([call("die"), "Sorry."]).chat(tools=[server], approve=lambda _: "no").send("Go.")
    assert reply.new_messages[2].text == "The call was denied: no" and value(server, "facts")["pid"] == pid


def test_the_server_gets_only_the_variables_that_it_is_given(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    with rabbet.mcp(f"{' '.join(SCRIPT)} 'two words' $HOME", env={"GIVEN": "yes"}, cwd=tmp_path) as server:
        facts = value(server, "facts")
    usual = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE", "__CF_USER_TEXT_ENCODING"}
    assert facts["env"].keys() - usual == {"GIVEN"}
    assert (facts["cwd"], facts["args"]) == (str(tmp_path.resolve()), ["two words", "$HOME"])
    assert capfd.readouterr().err == ""


def test_a_server_that_dies_is_an_error_and_is_started_again():
    with rabbet.mcp(SCRIPT) as server:
        first, child = value(server, "facts")["pid"], value(server, "spawn")
        event = result(server, "die")
        assert event.failed and "has stopped" in event.text
        assert value(server, "facts")["pid"] != first and is_gone(child)
    assert "is closed" in result(server, "facts").text


def test_a_call_that_hangs_is_an_error():
    with rabbet.mcp(SCRIPT, timeout=3) as server:
        event = result(server, "hang")
        assert event.failed and "within 3 seconds" in event.text
        assert not result(server, "facts").failed


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        (["no-such-program", "--key=hunter2"], 60, "cannot run no-such-program"),
        ([sys.executable, "-S", "-c", "import sys; sys.exit('no database')"], 60, "no database.*exit status 1"),
        (["sh", "-c", "cat > /dev/null"], 0.2, "within 0.2 seconds"),
    ],
)
def test_a_server_that_cannot_start_says_why(command, timeout, cause):
    with pytest.raises(rabbet.BackendError, match=cause) as refused:
        scripted([]).chat(tools=[rabbet.mcp(command, timeout=timeout)])
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("ending", ["close", "drop", "stubborn"])
def test_no_process_is_left(ending):
    server = rabbet.mcp([*SCRIPT, ending])
    pids = value(server, "facts")["pid"], value(server, "spawn")
    assert not any(map(is_gone, pids))
    if ending != "drop":
        server.close()
        assert is_gone(pids[0])
    del server
    gc.collect()
    until(lambda: all(map(is_gone, pids)))


def test_no_process_is_left_when_the_program_is_killed():
    program = (
        f"import rabbet, time; chat = rabbet.testing.scripted([{call('facts')!r}, '.'])"
        f".chat(tools=[rabbet.mcp({[*SCRIPT, 'stubborn']!r})]); "
        "print(chat.send('Go.').new_messages[2].text, flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        pid = json.loads(process.stdout.readline())["pid"]
        process.kill()
    until(lambda: is_gone(pid))


def test_async_callers_can_cancel_and_closing_ends_a_call():
    async def hanging(server):
        chat = scripted([call("hang"), "Done."]).chat(tools=[server])
        task = asyncio.create_task(chat.asend("Go."))
        await asyncio.to_thread(until, lambda: (loop := chat._loop and chat._loop()) and loop.history.running)
        return chat, task

    async def main():
        async with rabbet.mcp(SCRIPT) as server:
            chat, task = await hanging(server)
            task.cancel()
            await asyncio.wait([task])
            assert "interrupted" in chat.messages[-1].text
            _, task = await hanging(server)
        assert (await task).new_messages[2].text.startswith("Error: the MCP server")

    asyncio.run(main())


def test_names_that_clash_are_refused_until_they_are_told_apart(server):
    with rabbet.mcp([*SCRIPT, "b"], prefix="b_", only=["facts"]) as other, rabbet.mcp(SCRIPT) as twin:
        with pytest.raises(rabbet.InvalidRequest, match=r"two tools are named give.*prefix"):
            scripted([]).chat(tools=[server, twin])
        reply = scripted([call("b_facts"), "."]).chat(tools=[server, other]).send("Go.")
        assert json.loads(reply.new_messages[2].text)["args"] == ["b"] and other.tool_names == ["b_facts"]
    with pytest.raises(rabbet.InvalidRequest, match=r"no tool 'fact'.*facts"), rabbet.mcp(SCRIPT, only=["fact"]):
        pass


def test_odd_tools_are_served_and_a_broken_one_costs_only_itself(caplog):
    odd = {"type": "object", "properties": {"n": {"type": "integer", "format": "uint8", "examplez": [1]}}}
    more = {"two words": odd, "none": odd, "broken": {"type": "object", "properties": {"n": {"type": "whole"}}}}
    with rabbet.mcp(SCRIPT, env={"MORE_TOOLS": json.dumps(more)}) as server:
        assert server.tool_names[-2:] == ["two_words", "none"] and "'broken'" in caplog.text
        assert value(server, "two_words", n=1) == ["two words", {"n": 1}]


def test_a_chat_follows_the_servers_own_changes():
    with rabbet.mcp(SCRIPT) as server:
        chat = scripted([call("learn", name="new"), "Learnt.", call("new", n=1), "Done."]).chat(tools=[server])
        chat.send("Learn.")
        until(lambda: "new" in server.tool_names)
        assert chat.send("Use it.").new_messages[2].text == '["new", {"n": 1}]'


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("", {}, "empty"),
        (7, {}, "a URL, or a command"),
        ("a 'b", {}, "cannot be split"),
        ("ws://127.0.0.1", {}, "http://"),
        ("a", {"headers": {"A": "b"}}, "for a URL"),
        ("a", {"env": {"A": 1}}, "strings"),
        ("a", {"cwd": "no/such/folder"}, "folder"),
        ("a", {"only": "give"}, "list"),
        ("a", {"prefix": "a b"}, "prefix"),
        ("a", {"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments(source, options, cause):
    with pytest.raises(rabbet.InvalidRequest, match=cause):
        rabbet.mcp(source, **options)


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "rabbet._chat.mcp.connection", raising=False)
    with pytest.raises(rabbet.Unsupported, match="extra `mcp`"):
        rabbet.mcp(SCRIPT)


@contextmanager
def official_server(port=0, path="mcp"):
    """The package's own server, on HTTP. Gives its URL."""
    from mcp.server.mcpserver import Context, MCPServer

    app = MCPServer("harbour", log_level="CRITICAL")

    @app.tool()
    def tide(port: str, context: Context) -> dict[str, str]:
        return {"port": port, "key": context.headers.get("authorization", "")}

    @app.tool()
    async def learn(context: Context) -> None:
        app.add_tool(lambda: "Calm.", name="wind")
        await context.notify_tools_changed()

    web = app.streamable_http_app() if path == "mcp" else app.sse_app(sse_path=f"/{path}")
    server = uvicorn.Server(uvicorn.Config(web, log_level="critical", timeout_graceful_shutdown=0.1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
        finally:
            server.should_exit = True
            thread.join(30)


def test_http_with_headers_changes_and_a_server_that_goes_away():
    with official_server() as url:
        server = rabbet.mcp(f"{url}?key=hunter2", headers={"Authorization": "Bearer k"})
        assert value(server, "tide", port="Brest") == {"port": "Brest", "key": "Bearer k"}
        result(server, "learn")
        until(lambda: "wind" in server.tool_names)
        assert result(server, "wind").text == "Calm."
    with server:
        event = result(server, "tide", port="Brest")
        assert event.failed and "hunter2" not in event.text
        with official_server(int(url.split(":")[2].removesuffix("/mcp"))):
            assert value(server, "tide", port="Cork")["port"] == "Cork"


def test_the_older_transport_is_chosen_by_the_path_or_the_type(tmp_path):
    with official_server(path="sse") as url, rabbet.mcp(url, headers={"Authorization": "k"}) as server:
        assert value(server, "tide", port="Brest") == {"port": "Brest", "key": "k"}
    with official_server(path="events") as url:
        [server] = rabbet.mcp_servers(config(tmp_path, {"a": {"type": "sse", "url": url, "env": {"A": "b"}}}))
        assert "tide" in server.tool_names
        with pytest.raises(rabbet.BackendError, match="404") as refused, rabbet.mcp(f"{url}/sse?key=hunter2"):
            pass
    with server:
        assert result(server, "tide", port="Brest").failed and "hunter2" not in str(refused.value)


def test_a_refusal_over_http_has_its_status_and_no_secret():
    with mock_server(lambda *_: error(401, "who?")) as mock:
        with pytest.raises(rabbet.BackendError, match="401") as refused, rabbet.mcp(f"{mock.url}?key=hunter2"):
            pass
        with pytest.raises(rabbet.InvalidRequest, match="header 'Key'") as bad:
            rabbet.mcp(mock.url, headers={"Key": "hunter2\nX: y"})
    assert "hunter2" not in f"{refused.value}{bad.value}"


def config(folder, servers, encoding="utf-8"):
    (path := folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}, indent=1), encoding, newline="\r\n")
    return path


ENTRY = {"command": SCRIPT[0], "args": SCRIPT[1:]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_servers(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MY_TOKEN", "t")
    env = {"A": "${MY_TOKEN}", "B": "${env:MY_TOKEN}/${UNSET_ONE:-b}", "PORT": 80}
    servers = {"my db": ENTRY | {"env": env, "autoApprove": ["x"]}, "b": ENTRY | {"includeTools": ["give"]}}
    first, second = rabbet.mcp_servers(config(tmp_path, servers | {"off": {"disabled": True}}, encoding))
    with first, second:
        seen = value(first, "my_db__facts")["env"]
        assert second.tool_names == ["b__give"]
    assert (seen["A"], seen["B"], seen["PORT"]) == ("t", "t/b", "80") and "MY_TOKEN" not in seen


def test_the_keys_and_variables_of_editors(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_INPUT_API_KEY", "k")
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".env").write_text('A="a ${b}"\n# no\nKEY=old\n', "utf-8-sig", newline="\r\n")
    entry = ENTRY | {
        "type": "stdio",
        "cwd": "${workspaceFolder}",
        "envFile": "${workspaceFolder}${/}.env",
        "env": {"KEY": "${input:api-key}", "PLACE": "${userHome}", "RATE": 0.5, "UNSET": None},
        "gallery": True,
        "version": "1.0.0",
        "dev": {"watch": "*.py"},
        "sandboxEnabled": False,
        "tools": ["*"],
        "disabledTools": ["die", "gone"],
        "excludeTools": ["hang"],
    }
    [server] = rabbet.mcp_servers(config(tmp_path / ".vscode", {"io.example/harbour": entry}))
    with server:
        facts = value(server, "facts")
        assert server.tool_names == ["give", "refuse", "facts", "spawn", "learn"]
    seen = [facts["env"].get(name) for name in ("A", "KEY", "PLACE", "RATE", "UNSET")]
    assert seen == ["a ${b}", "k", str(Path.home()), "0.5", None] and facts["cwd"] == str(tmp_path.resolve())


def test_an_entry_that_cannot_be_used_costs_only_itself(tmp_path, caplog):
    [server] = rabbet.mcp_servers(config(tmp_path, {"a": ENTRY | {"sandboxEnabled": True}, "b": ENTRY}))
    with server:
        assert "b__facts" in server.tool_names
    assert "Left out the server 'a': 'sandboxEnabled' is not supported" in caplog.text


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ([], "must have the form"),
        ({}, "no server"),
        ({"a": {}}, "either a command or a url"),
        ({"a": {"comand": "x"}}, "did you mean command"),
        ({"a": ENTRY | {"sandboxEnabled": True}}, "'sandboxEnabled' is not supported"),
        ({"a": ENTRY | {"enabled": False}}, "no server"),
        ({"a": ENTRY | {"disabled": "false"}}, "true or false"),
        ({"a": ENTRY | {"disabledTools": "die"}}, "disabledTools must be a list"),
        ({"a": ENTRY | {"envFile": "no/such.env"}}, "cannot read the envFile"),
        ({"a": ENTRY | {"env": {"A": "${input:no-key}"}}}, "MCP_INPUT_NO_KEY"),
        ({"a": ENTRY | {"type": "ws"}}, "transport 'ws'"),
        ({"a": {"url": "sleep 1"}}, "begins with http"),
        ({"a": {"command": "x", "args": "y"}}, "a list"),
        ({"a": ENTRY | {"env": {"A": "${UNSET_ONE}"}}}, "'a'.*UNSET_ONE"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, servers, cause):
    with pytest.raises(rabbet.InvalidRequest, match=cause):
        rabbet.mcp_servers(config(tmp_path, servers))
