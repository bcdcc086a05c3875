import pytest

from rabbet._core.errors import ModelError
from rabbet._models.names import HubName
from rabbet._models.variants import choose_projector, choose_variant, find_variants

REPO = [
    "README.md",
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m-IQ4_XS.gguf",
    "m.q5_k_m.gguf",
    "m-BF16.gguf",
    "m-UD-Q2_K_XL.gguf",
    "m-Q6_K-imatrix.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "mmproj-m-F16.gguf",
    "mmproj-m-Q8_0.gguf",
    "mtp-m-Q4_K_M.gguf",
    "imatrix.gguf",
    "m-F16.imatrix.gguf",
]


def choose(files, tag=None):
    return list(choose_variant(HubName("o/m", tag), find_variants(files)).files)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("Q4_K", ["m-Q4_K.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q5_K_M", ["m.q5_k_m.gguf"]),
        ("Q6_K", ["m-Q6_K-imatrix.gguf"]),
        ("UD-Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_chooses_its_files(tag, expected):
    assert choose(REPO, tag) == expected


@pytest.mark.parametrize("tag", ["F16", "Q5_K", "Q4_XS", "imatrix"])
def test_an_unknown_tag_lists_the_models_alone(tag):
    with pytest.raises(ModelError, match=r"one of Q8_0, BF16, IQ4_XS, Q4_K, Q4_K_M, Q6_K, UD-Q2_K_XL, Q5_K_M$"):
        choose(REPO, tag)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["model.gguf", "mmproj.gguf"], "model.gguf"),
        (["m-f16.gguf", "m-q8_0.gguf"], "m-q8_0.gguf"),
        (["m-q4_0.gguf", "m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf"], "m-q4_0.gguf"),
    ],
)
def test_the_default(files, expected):
    assert choose(files) == [expected]


def test_two_models_of_one_quantisation_are_told_apart_by_name():
    files = ["small-Q4_K_M.gguf", "large-Q4_K_M.gguf"]
    for tag in (None, "Q4_K_M"):
        with pytest.raises(ModelError, match="large-Q4_K_M, small-Q4_K_M"):
            choose(files, tag)
    assert choose(files, "small-Q4_K_M") == ["small-Q4_K_M.gguf"]


SIZES = [
    "vl-2B-Q4_0.gguf",
    "vl-2.5B-Q4_0.gguf",
    "text-7B-Q4_0.gguf",
    "mmproj-vl-2.5B-F16.gguf",
    "vl-2B.mmproj-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("files", "tag", "expected"),
    [
        (REPO, "Q8_0", "mmproj-m-F16.gguf"),
        (["m-Q4_0.gguf", "mmproj-F32.gguf", "mmproj-BF16.gguf"], None, "mmproj-BF16.gguf"),
        (["m-Q4_0.gguf", "vision/mmproj-model.gguf", "mmproj.md"], None, "vision/mmproj-model.gguf"),
        (["m-Q4_0.gguf"], None, None),
        (SIZES, "vl-2B-Q4_0", "vl-2B.mmproj-Q8_0.gguf"),
        (SIZES, "vl-2.5B-Q4_0", "mmproj-vl-2.5B-F16.gguf"),
        (SIZES, "text-7B-Q4_0", None),
    ],
)
def test_a_model_gets_its_own_projector(files, tag, expected):
    assert choose_projector(choose_variant(HubName("o/m", tag), find_variants(files)), files) == expected


@pytest.mark.parametrize(
    "head", ["dspark-m", "DSpark-m", "heads/dspark-m", "m-dspark", "m-mtp", "m-eagle3", "m.dflash"]
)
def test_a_draft_head_is_never_the_model(head):
    assert choose([f"{head}-Q4_K_M.gguf", "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]


@pytest.mark.parametrize("files", [["m-MTP-Q4_K_M.gguf", "m-Q8_0.gguf"], ["m-mtp-Q4_K_M.gguf", "m-mtp-Q8_0.gguf"]])
def test_a_model_may_be_named_for_the_head_inside_it(files):
    assert choose(files) == files[:1]
