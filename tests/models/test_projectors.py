"""Getting a projector, and what it makes of images, on tiny ones."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import PIL.Image
import pytest
from gguf import GGUFReader
from support import checkpoints, vision_checkpoints
from support.models import files_in, resolve_error, stored_sizes
from support.vision_checkpoints import TILE, TILE_CELLS

from rabbet._core.errors import BackendError, InvalidRequest, ModelError
from rabbet._core.images import read_image
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._models.resolve import remove, resolve
from rabbet._runtimes.llama_cpp import vision
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime


@pytest.fixture
def files(tmp_path):
    return resolve(vision_checkpoints.write_idefics(tmp_path / "vlm"))


@pytest.fixture
def start(files, tmp_path):
    """Opens the tiny model with its own projector, one of another kind, or a given file."""
    with ExitStack() as stack:

        def start(kind=None, *, path=files.projector):
            path = vision_checkpoints.write_projector(tmp_path / "other.gguf", kind) if kind else path
            return stack.enter_context(
                closing(LlamaRuntime(ModelParts(files.weights, path), LoadOptions(context=1024, threads=1)))
            )

        yield start


def image(size=(TILE, TILE), colour="red", detail="auto"):
    PIL.Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return read_image(file.getvalue(), detail)


def chunks_of(projector, image):
    return [item for item in projector.preprocess(image) if not isinstance(item, int)]


def logits_after(runtime, chunk):
    assert runtime.rewind(0, 0)
    runtime.prefill_image(0, 0, chunk)
    return runtime.decode([Feed(0, chunk.positions, [70], [0])])[0][0].copy()


def test_a_gguf_repository_comes_with_its_projector(hub, home, tmp_path):
    projector = vision_checkpoints.write_projector(tmp_path / "p.gguf", "gemma3").read_bytes()
    hub.repos["Org/V"] = {"v-Q4_0.gguf": b"GGUF of a model", "mmproj-F32.gguf": b"unused", "mmproj-F16.gguf": projector}
    files = resolve("Org/V")
    assert files.projector.read_bytes() == projector
    assert stored_sizes() == {"Org/V:Q4_0": len(b"GGUF of a model") + len(projector)}
    assert resolve("Org/V") == files
    assert hub.downloads == ["v-Q4_0.gguf", "mmproj-F16.gguf"]
    files.projector.unlink()
    assert resolve("Org/V").projector.is_file()
    remove(str(files.projector))
    assert files_in(home) == []


def test_a_projector_without_a_vision_encoder_is_dropped_and_a_cut_one_refused(hub, tmp_path):
    projector = vision_checkpoints.write_projector(tmp_path / "p.gguf", "gemma3", sees=False).read_bytes()
    hub.repos["Org/Speech"] = {"m.gguf": b"GGUF of a model", "mmproj.gguf": projector}
    hub.repos["Org/Cut"] = {"m.gguf": b"GGUF of a model", "mmproj.gguf": projector[:-500]}
    assert resolve("Org/Speech").projector is None
    assert "mmproj.gguf is cut short" in resolve_error("Org/Cut")


def test_an_import_keeps_its_projector_and_prefers_the_processors_template(hub, tmp_path):
    folder = vision_checkpoints.write_idefics(tmp_path / "vlm")
    checkpoints.write_json(folder / "chat_template.json", {"chat_template": "sees"})
    hub.add_folder("Org/Vlm", folder)
    for name in (folder, "Org/Vlm"):
        files = resolve(name)
        assert GGUFReader(files.weights[0]).fields["tokenizer.chat_template"].contents() == "sees"
        assert files.projector.is_file()
        assert resolve(name) == files


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"hidden_act": "relu"}, "activation is relu"),
        ({"num_attention_heads": 3}, "does not divide"),
        ({"intermediate_size": 16}, "no wider"),
        ({"image_size": 40}, "whole groups of patches"),
        ({"num_hidden_layers": 2}, "layers.1.layer_norm1.weight is missing"),
        ({"edit_weights": lambda w: w.update({"model.vision_model.head": w["lm_head.weight"]})}, "vision_model.head"),
    ],
)
def test_an_encoder_that_cannot_be_imported_is_named(tmp_path, home, overrides, cause):
    assert cause in resolve_error(vision_checkpoints.write_idefics(tmp_path / "vlm", **overrides))
    assert files_in(home) == []


def test_a_wrong_projector_file_is_named(start, files, tmp_path):
    whole = files.projector.read_bytes()
    causes = {
        tmp_path / "absent": "No such file",
        tmp_path / "vlm" / "config.json": "not a GGUF",
        files.weights[0]: "not a vision projector",
        vision_checkpoints.write_projector(tmp_path / "wide.gguf", "gemma3", 48): "belongs to another model",
        vision_checkpoints.write_projector(tmp_path / "new.gguf", "unheard-of"): "does not load: .*unheard-of",
    }
    for size in (4, 30, 300, len(whole) // 2, len(whole) - 100):
        (tmp_path / f"cut-{size}").write_bytes(whole[:size])
        causes[tmp_path / f"cut-{size}"] = "cut short"
    for path, cause in causes.items():
        with pytest.raises(ModelError, match=f"^[^\n]*{cause}[^\n]*$"):
            start(path=path)


@pytest.mark.parametrize(
    ("size", "tiles"),
    [
        ((1, 1), [1, 1, 1]),
        ((40, 40), [1, 1, 1]),
        ((96, 64), [1, 3, 7]),
        ((999, 999), [1, 5, 17]),
        ((1, 999), [1, 3, 5]),
    ],
)
def test_tiles_follow_the_size_and_the_detail(start, size, tiles):
    projector = start().projector
    assert [len(chunks_of(projector, image(size, detail=detail))) for detail in ("low", "auto", "high")] == tiles


def test_tiles_are_marked_as_the_family_was_trained(start):
    runtime = start()

    def decoded(size):
        items = runtime.projector.preprocess(image(size))
        pieces = [runtime.vocabulary.pieces[item] if isinstance(item, int) else b"#" for item in items]
        text = "".join(piece.decode() if isinstance(piece, bytes) else piece.text for piece in pieces)
        return text.replace("<fake_token_around_image>", "|")

    assert decoded((9, 9)) == "|<global-img>#|"
    assert decoded((64, 64)) == "|<row_1_col_1>#|<row_1_col_2>#\n|<row_2_col_1>#|<row_2_col_2>#\n\n|<global-img>#|"


def test_a_model_of_any_resolution_is_shown_no_more_than_the_detail_and_the_image_allow(start):
    projector = start("qwen2vl_merger").projector

    def cells(size):
        return [chunks_of(projector, image(size, detail=detail))[0].cells for detail in ("low", "auto", "high")]

    assert cells((112, 112)) == [4 * 4] * 3
    assert cells((1120, 560)) == [16 * 8, 32 * 16, 40 * 20]
    assert max(cells((1, 1)) + cells((5000, 1))) < 300
    assert projector.min_batch == 0


@pytest.mark.parametrize("kind", [None, "gemma3", "qwen2vl_merger"])
def test_a_chunk_is_encoded_once_and_prefilled_as_itself(start, kind, encodes):
    runtime = start(kind)
    red, blue, red_again = (
        logits_after(runtime, chunks_of(runtime.projector, image(colour=colour))[0])
        for colour in ("red", "blue", "red")
    )
    assert np.array_equal(red, red_again)
    assert not np.allclose(red, blue, atol=1e-3)
    assert len(encodes) == 2


def test_a_chunk_that_must_be_read_whole_is_refused_if_it_cannot_be(start, monkeypatch):
    assert start("gemma3").projector.min_batch == 256
    monkeypatch.setattr(vision, "_LARGEST_BATCH", 128)
    with pytest.raises(InvalidRequest, match="takes 256 tokens, and this model reads at most 128"):
        start("gemma3").projector.preprocess(image())


def test_digests_tell_tiles_images_and_details_apart_in_any_projector(start):
    images = [image((64, 64)), image((64, 64), "blue"), image((64, 64), detail="high")]
    first, second = ([p.digest for one in images for p in chunks_of(start().projector, one)] for _ in range(2))
    assert first == second
    assert len(set(first)) == 15


def test_the_least_recently_used_image_is_evicted_first(start, monkeypatch, encodes):
    encoded, waiting = 4 * TILE_CELLS * vision_checkpoints.TEXT_WIDTH, 12 * TILE * TILE
    monkeypatch.setattr("rabbet._runtimes.llama_cpp.plan.IMAGE_CACHE", 2 * encoded + waiting)
    projector, counts = start().projector, []
    for colour in ("red", "blue", "green", "red", "white", "red", "blue"):
        chunks_of(projector, image(colour=colour))[0].encode()
        counts.append(len(encodes))
    assert counts == [1, 2, 3, 3, 4, 4, 5]


def test_threads_share_one_encoding(start, encodes):
    projector = start().projector
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [chunk.encode() for chunk in chunks_of(projector, image((64, 64)))], range(8)))
    assert len(encodes) == 5


def test_closing_ends_the_threads_that_are_encoding(start):
    runtime, busy = start(), threading.Barrier(5)
    (unencoded,) = chunks_of(runtime.projector, image())

    def encode_many(thread):
        busy.wait()
        for shade in range(1 << 16):
            for chunk in chunks_of(runtime.projector, image((64, 64), (thread, *divmod(shade, 256)))):
                chunk.encode()

    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(encode_many, thread) for thread in range(4)]
        busy.wait()
        chunks_of(runtime.projector, image(colour="blue"))[0].encode()
        runtime.close()
    for late in (
        *(result.result for result in results),
        unencoded.encode,
        lambda: runtime.projector.preprocess(image()),
    ):
        with pytest.raises(BackendError, match="the model is closed"):
            late()
