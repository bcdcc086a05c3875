"""Jobs that embed their rows."""

import json

import numpy as np
import pyarrow.parquet
import pytest

import rabbet
from rabbet._batch.settings import Embedding
from rabbet._cli.app import dispatch
from rabbet.testing import scripted


def test_a_row_that_is_too_long_fails_alone_and_can_be_retried_with_truncation(job, embedder):
    texts = ["the tide", "tide " * 60, "a cafe"]
    job.write(*({"id": index, "text": text, "system": "data"} for index, text in enumerate(texts)))
    first, long, last = (value for _, value in job.run(model=embedder, embedding=Embedding()))
    np.testing.assert_allclose([first, last], embedder.embed(texts[::2]), atol=2e-3)
    assert long.startswith("the text has 62 tokens") and "--truncate" in long
    assert job.rows()[0]["input"] == {"system": "data"}
    rows = job.run(model=embedder, embedding=Embedding(truncate=True), retry_failed=True)
    assert job.progress.answered == 1
    np.testing.assert_allclose(rows[1][1], embedder.embed(texts[1], truncate=True), atol=1e-8)


def test_a_job_goes_on_where_it_stopped_and_only_as_it_was_begun(job, embedder):
    job.write(*({"text": f"tide {number}"} for number in range(200)))
    whole = job.run(model=embedder, embedding=Embedding(dimensions=4))
    job.output.write_bytes(job.output.read_bytes()[:-500])
    resumed = job.run(model=embedder, embedding=Embedding(dimensions=4))
    assert 0 < job.progress.answered < 10
    np.testing.assert_allclose([value for _, value in resumed], [value for _, value in whole], atol=0.01)
    with pytest.raises(rabbet.InvalidRequest, match="begun with a different dimensions"):
        job.run(model=embedder, embedding=Embedding(dimensions=8))


def test_what_is_no_row_s_fault_stops_the_job(job, embedder):
    job.write({"text": "a", "prompt": "a"})
    for settings, message in [
        ({"model": embedder, "embedding": Embedding(dimensions=999)}, "dimensions must be at most"),
        ({"model": embedder, "embedding": Embedding(), "system": "Be brief."}, "give no system message"),
        ({"model": scripted([]), "embedding": Embedding()}, "a chat model, which cannot embed"),
        ({"model": embedder}, "add --embed"),
    ]:
        with pytest.raises(rabbet.RabbetError, match=message):
            job.run(**settings)
    assert not job.rows()


def test_rows_of_text_without_a_prompt_get_a_hint(job):
    for row, has_hint in [({"Text": "a"}, True), ({"title": "a"}, False), ({"text": "a", "prompt": 1}, False)]:
        job.write(row)
        with pytest.raises(rabbet.InvalidRequest, match="no row of") as refused:
            job.run()
        assert ("add --embed" in str(refused.value)) == has_hint


def test_the_command_writes_a_table(tiny_embedder, embedder, tmp_path, capsys):
    (source := tmp_path / "in.csv").write_text("title,body\ntide,at 6\n")
    command = ["batch", str(tiny_embedder), str(source), str(tmp_path / "out.parquet"), "--threads=1"]
    assert dispatch([*command, "--dimensions=8"]) and "add --embed" in capsys.readouterr().err
    assert not dispatch([*command, "--embed", "--prompt", "{title}: {body}", "--dimensions=8"])
    [row] = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    np.testing.assert_allclose(row["value"], embedder.embed("tide: at 6", dimensions=8), atol=1e-8)


def test_lines_in_openai_s_format_are_embedded(job, embedder):
    job.write(*({"custom_id": n, "url": "/v1/embeddings", "body": {"input": n}} for n in ("tide", "a " * 50)))
    job.finish(model=embedder)
    good, long = map(json.loads, job.output.read_text().splitlines())
    np.testing.assert_allclose(good["response"]["body"]["data"][0]["embedding"], embedder.embed("tide"), atol=1e-8)
    assert long["error"]["code"] == "context_length_exceeded"
