"""Files as people have them."""

import csv
import io
import random

import pytest
from support.echo import Echo

from rabbet import InvalidRequest
from rabbet._batch.source import Source

REVIEWS = [("a", '"Great phone, I said'), ("b", "Awful battery"), ("c", 'The screen is 6"'), ("d", "Fine")]


def typed(rows, separator="\t"):
    return "".join(f"{separator.join(row)}\n" for row in [("id", "prompt"), *rows])


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def turns(monkeypatch):
    asked, start = [], Echo.start
    monkeypatch.setattr(Echo, "start", lambda *given: (asked.append(given[1].messages), start(*given)))
    return lambda: [[(message.role, message.text) for message in turn] for turn in asked]


@pytest.mark.parametrize(
    "rows",
    [
        REVIEWS,
        [("a", '"Hello" she said'), ("b", '"Hi"')],
        [("a", '"Hi"'), ("b", "Fine")],
        [("a", '"Hi, you"'), ("b", "Fine, too")],
        [("a", '"never closed'), ("b", "Fine")],
        [("a", '"'), ("b", '"')],
    ],
)
def test_quotation_marks_in_a_tsv_are_text(job, rows):
    assert job.given("in.tsv", typed(rows)).run() == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cell", ["two\nlines", 'say "hi"', "a\tb", "one,\n\ntwo, three", 'f("x"):\n\treturn 1'])
@pytest.mark.parametrize("name", ["in.tsv", "in.csv"])
def test_a_table_that_a_program_quoted(job, name, cell, quoting):
    rows = [("a", cell), ("b", "Fine")]
    content = written([("id", "prompt"), *rows], delimiter="\t" if name == "in.tsv" else ",", quoting=quoting)
    assert job.given(name, content).run() == rows


@pytest.mark.parametrize(
    "content",
    [
        'prompt\r\n"two\nlines"\r\nFine\r\n',
        '"prompt"\n"two\nlines"\n"Fine"\n',
        'prompt\n"two\nlines"\n"say ""hi"""\n',
        'prompt,n\n"two\nlines",1\n"Well, Bo\nthanks, Ada",2\n',
    ],
)
def test_lines_that_could_be_rows_are_a_cell_if_a_program_wrote_the_file(job, content):
    first, _ = job.given("in.csv", content).run()
    assert first == (0, "two\nlines")


def test_a_quoted_tsv_that_somebody_added_to(job):
    rows = job.given("in.tsv", typed([("a", '"two\nlines"'), ("b", '"Hello" she said'), ("c", '6"')])).run()
    assert rows == [("a", "two\nlines"), ("b", '"Hello" she said'), ("c", '6"')]


@pytest.mark.parametrize(
    ("name", "content", "lines", "counts"),
    [
        ("in.csv", typed(REVIEWS, ","), "lines 2 to 4", (2, 4)),
        ("in.csv", typed([("a", '"Great'), ("b", '6"'), ("c", '"x, y"')], ","), "lines 2 to 3", (2, 3)),
        ("in.tsv", typed([*REVIEWS, ("e", '"two\nlines"')]), "lines 2 to 4", (3, 6)),
        ("in.tsv", 'prompt\n"Great phone\nAwful\n6"\nFine\n', "lines 2 to 4", (2, 4)),
        ("in.csv", 'prompt\n"Great phone\nAwful\n6"\nFine\n', "lines 2 to 4", (2, 4)),
        ("in.csv", 'prompt\r\n"Great phone\r\nAwful\r\n6"\r\n"Fine"\r\n', "lines 2 to 4", (2, 4)),
        ("in.csv", 'prompt\r"Great phone\rAwful\r6"\rFine\r', "lines 2 to 4", (2, 4)),
        ("in.csv", 'id,prompt\na,"Great\nb, Awful\nc, 6"\nd,Fine\n', "lines 2 to 4", (2, 4)),
        ("in.csv", 'prompt,id\n"Great, a\n\n6", b\n', "lines 2 to 4", (1, 2)),
        ("in.csv", typed([*REVIEWS, ("e", '"two\nlines"')], ", "), "lines 2 to 4", (3, 6)),
        ("in.csv", 'id,prompt,note\na,"Great\nb,6"\nc,Fine,x\n', "lines 2 to 3", (2, 3)),
        ("in.tsv", 'id\tprompt\tnote\na\t"Great\tx\nb\tAwful\nc\t6"\ty\n', "lines 2 to 4", (1, 3)),
    ],
)
def test_a_file_that_could_mean_either_stops_until_a_flag_says_which(job, name, content, lines, counts):
    with pytest.raises(InvalidRequest, match=f"{name}, the quotation marks of {lines} .*--quoted.*--no-quoted"):
        job.given(name, content).run()
    assert (len(job.run(quoted=True)), len(job.run(quoted=False))) == counts


def test_no_row_of_a_random_table_is_lost_or_merged(tmp_path):
    chance, stopped = random.Random(3), 0
    for turn in range(600):
        separator, by_hand, width = "\t,"[turn % 2], turn % 4 < 2, chance.randint(2, 4)
        parts = ["word", " and ", '"', "6", *(() if by_hand else ("\n", ", ", separator))]
        rows = [[f"r{n}", *("".join(chance.choices(parts, k=3)) for _ in range(1, width))] for n in range(6)]
        table = [["id", "prompt", "x", "y"][:width], *rows]
        path = tmp_path / ("in.tsv" if separator == "\t" else "in.csv")
        path.write_text("\n".join(map(separator.join, table)) if by_hand else written(table, delimiter=separator))
        try:
            records = list(Source(path).records())
        except InvalidRequest as error:
            assert "--quoted" in str(error)
            stopped += 1
            continue
        assert len(records) == len(rows), path.read_text()
        assert by_hand or [list(record.fields.values()) for record in records] == rows
    assert stopped < 60


def test_no_row_is_lost_between_a_stray_pair_of_marks(tmp_path):
    chance = random.Random(5)
    for _ in range(300):
        width, gaps = chance.randint(1, 4), chance.choice([[","], [", "], [",", ", "], [";", "; "], ["\t"]])
        rows = [chance.choices(["Great phone", "b", "6"], k=width) for _ in range(5)]
        first, last = sorted(chance.sample(range(5), 2))
        rows[first][chance.randrange(width)], rows[last][chance.randrange(width)] = '"I said', 'it is 6"'
        text = "".join(f"{chance.choice(gaps).join(row)}\n" for row in [["prompt", "x", "y", "z"][:width], *rows])
        (path := tmp_path / "in.csv").write_text(text, newline=chance.choice(["\n", "\r\n"]))
        try:
            assert len(list(Source(path).records())) == len(rows), text
        except InvalidRequest as error:
            assert "--no-quoted" in str(error)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["ü", "€", "5 €", "Müller", "„Spaß“", "café"])
def test_a_short_file_in_the_encodings_of_excel(job, encoding, word):
    assert job.given("in.csv", f"id;prompt\r\na;{word}\r\n".encode(encoding)).run() == [("a", word)]
    assert any("Windows-1252" in note for note in job.reporter.notes) == (encoding == "cp1252")


def test_short_western_texts_are_not_taken_for_another_code_page(job):
    words = ["£5", "año", "½", "äöüß ÄÖÜ", "åæø", "éàèù", "€€€€", "Émile à Noël", "«\xa0café\xa0»", "Það þýðir", "ação"]
    words.append("Það þýðir " * 20 + "áéýú")
    for word in words:
        assert job.given("in.csv", f"id;prompt\r\na;{word}\r\n".encode("cp1252")).run() == [("a", word)]


@pytest.mark.parametrize("plain", [1, 200])
@pytest.mark.parametrize("word", ["Zoë", "5 €", "it’s", "Łódź", "Москва", "東京", "🪚"])
def test_a_stray_byte_in_utf_8_spoils_only_its_row(job, word, plain):
    content = ("prompt\n" + "The battery is fine\n" * plain + f"{word}\n").encode() + b"caf\xe9\n"
    *_, (_, good), (_, bad) = job.given("in.csv", content).run()
    assert good == word and "save it as UTF-8" in bad and job.progress.failed == 1


@pytest.mark.parametrize(
    ("encoding", "text", "plain"),
    [
        ("cp1251", "Москва", 200),
        ("shift_jis", "東京", 200),
        ("cp1251", "Да, он не я", 0),
        ("shift_jis", "バッテリーが悪い", 0),
        ("gbk", "北京", 0),
        ("cp1253", "Αθήνα", 0),
        ("cp1250", "Świetny telefon ale słaba bateria, dziękuję bardzo", 0),
        ("mac-roman", "Les données ont été créées à côté du répertoire", 0),
    ],
)
def test_text_in_another_code_page_fails_and_is_never_sent_garbled(job, encoding, text, plain):
    content = "id;prompt\n" + "".join(f"{n};The battery is fine\n" for n in range(plain)) + f"a;Fine\nb;{text}\n"
    *_, good, bad = job.given("in.csv", content.encode(encoding)).run()
    assert good == ("a", "Fine") and "save it as UTF-8" in bad[1] and all(map(str.isascii, job.asked))


def test_the_one_letter_of_windows_1252_may_come_late(job):
    content = "id,prompt,note\na,x," + "word " * 100_000 + "\nb,Müller,\n"
    assert job.given("in.csv", content.encode("cp1252")).run() == [("a", "x"), ("b", "Müller")]


def test_a_table_in_another_code_page_goes_on_once_it_is_saved_as_utf_8(job):
    content = "id;prompt\r\na;Fine\r\nb;Москва\r\n"
    job.given("in.csv", content.encode("cp1251")).run()
    assert job.given("in.csv", content).run() == [("a", "Fine"), ("b", "Москва")] and job.asked == ["Москва"]


@pytest.mark.parametrize("prompt", ["{prompt}", "{Город}"])
def test_a_header_in_another_code_page_is_refused(job, prompt):
    with pytest.raises(InvalidRequest, match="save it as CSV UTF-8"):
        job.given("in.csv", "prompt;Город\r\na;b\r\n".encode("cp1251")).run(prompt=prompt)


def test_a_folders_file_may_be_windows_1252(tmp_path):
    (tmp_path / "a.txt").write_bytes("Müller paid 5 €".encode("cp1252"))
    assert [record.fields["text"] for record in Source(tmp_path).records()] == ["Müller paid 5 €"]


def test_json_lines_are_unicode_and_a_bad_line_spoils_no_other(job):
    assert job.given("in.jsonl", '"Zoë"\r\n'.encode("utf-16")).run() == [(0, "Zoë")]
    assert job.given("in.jsonl", '"Zoë"\n'.encode() + b'"caf\xe9"\n').run()[0] == (0, "Zoë")


@pytest.mark.parametrize(
    ("name", "top"),
    [
        ("in.csv", "sep=;\nid;prompt"),
        ("in.csv", '\ufeff"sep=;"\r\nid;prompt'),
        ("in.csv", "Reviews, March\nid;prompt"),
        ("in.csv", 'sep=;\n"Reviews;;\n;;\nExported:;today;\nID;Prompt;'),
        ("in.csv", "Prompt\nid;prompt"),
        ("in.csv", "id;prompt\nid;prompt"),
        ("in.tsv", "id;prompt"),
        ("in.csv", " Custom ID ;PROMPT"),
    ],
)
def test_what_stands_above_the_rows(job, name, top):
    assert job.given(name, f"{top}\na;x, y\nb;z\n").run() == [("a", "x, y"), ("b", "z")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "id,system,prompt\nr1,Be brief.,a\nr2,,b\n"),
        ("in.tsv", "Id\tSystem Prompt\tPrompt\nr1\tBe brief.\ta\nr2\tNaN\tb\n"),
        ("in.jsonl", '{"ID": "r1", "system": "Be brief.", "Prompt": "a"}\n{"Id": "r2", "system": NaN, "prompt": "b"}'),
    ],
)
@pytest.mark.parametrize("prompt", [None, "{prompt}"])
def test_a_rows_id_and_system_message_under_any_form_of_their_names(job, turns, name, content, prompt):
    assert job.given(name, content).run(system="Repeat.", prompt=prompt) == [("r1", "a"), ("r2", "b")]
    shared = ("system", "Repeat.")
    assert turns() == [[shared, ("system", "Be brief."), ("user", "a")], [shared, ("user", "b")]]


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({"system_field": ""}, [("user", "a")]),
        ({"system_field": "role"}, [("system", "Help."), ("user", "a")]),
        ({"prompt": "{System}: {prompt}"}, [("user", "Linux: a")]),
    ],
)
def test_a_column_named_system_may_be_data(job, turns, settings, asked):
    job.given("in.csv", "system,role,prompt\nLinux,Help.,a\n").run(**settings)
    assert turns() == [asked]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", '{"id": NaN, "a": NaN, "b": "Nan"}\n{"id": NaN, "a": NaN, "b": NaN}'),
        ("in.csv", "id,a,b\nNaN,NaN,Nan\nnan,<NA>,nan\n"),
    ],
)
def test_nan_is_no_value(job, name, content):
    first, second = job.given(name, content).run(prompt="{a}|{b}")
    assert first == (0, "|Nan") and second[0] == 1 and "no text in 'a', 'b'" in second[1]
