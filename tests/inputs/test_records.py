"""Parsing of sample files in the dialects that spreadsheets and scripts write."""

import json

import pytest
from text_models import save_text_model

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SampleSpec
from onnxweld.errors import OnnxweldError
from onnxweld.inputs.records import Record, read_records
from onnxweld.inputs.sample_files import load_samples
from onnxweld.inputs.synthetic import create_synthesizer
from onnxweld.io.load import load_model

TEXT = 'caf\u00e9; "so", good\nreally'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffid,Text,label\r\n1,"caf\u00e9; ""so"", good\r\nreally",pos\r\n,,\r\n'),
        ("a.CSV", 'label;text\npos;"caf\u00e9; ""so"", good\nreally"\n'),
        ("a.tsv", 'sentence \tlabel\n"caf\u00e9; ""so"", good\nreally"\tpos\t\n'),
        ("a.json", json.dumps([{"text": TEXT, "label": "pos"}], indent=1)),
    ],
)
def test_every_format_yields_same_record(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_records(tmp_path / name) == [Record(TEXT, "pos")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,stars\ngood,5", "'review', 'stars'"),
        ("a.csv", "text,sentence\na,b", "both 'text' and 'sentence'"),
        ("a.csv", "text,label\ngood, really,1", "line 2 .* more cells"),
        ("a.csv", 'text,label\n"open,0\nnext,1', "line 2 .* malformed quoted cell"),
        ("a.csv", "review,topic\nwhy?,question\nfine,other", "line 1 .* --text-column"),
        ("a.csv", "query,passage\nq,p\n,p", "line 3 .* no value for 'query'"),
        ("a.jsonl", '{"query": null, "passage": "p"}', "line 1 .* no value for 'query'"),
        ("a.jsonl", '{"query": "q"}\n{"query": "q", "passage": "p"}', "line 1 .* no value for 'passage'"),
        ("a.json", '{"data": ["a"]}', "'data'.* --text-column"),
        ("a.json", '[{"messages": [{"role": "user"}]}]', "item 1"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(OnnxweldError, match=message):
        read_records(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'text\tlabel\n"Best\t0\nFine\t1\n12" one\t0\n', ['"Best', "Fine", '12" one']),
        ("a.tsv", 'text\tlabel\n"Best\t0\nFine\t1\n', ['"Best', "Fine"]),
        ("a.tsv", 'text\tlabel\n"Best\t0\nFine\t1\nthe 12"\t0\n', ['"Best', "Fine", 'the 12"']),
        ("a.csv", 'id, text, label\n1, "Cheap, good",\n', ["Cheap, good"]),
        ("a.csv", "sep=;\nid;text\n1;Cheap, good\n", ["Cheap, good"]),
        ("a.csv", "Reviews of May,\n,\ntext,label\nFine,1\ntext,label\nBad,0", ["Fine", "Bad"]),
        ("a.csv", "Details,,Values\nid,text,label\n1,Fine,0", ["Fine"]),
        ("a.csv", "Reviews\nid;text\n1;Fine\n", ["Fine"]),
        ("a.csv", 'text\nCheap, good\n"Hot, too"\n', ["Cheap, good", "Hot, too"]),
        ("a.json", '{"text": "Fine"}\n{"text": "Bad", "query": null}\n', ["Fine", "Bad"]),
        ("a.jsonl", '[\n{"text": "Fine"},\n{"text": "Bad"}\n]', ["Fine", "Bad"]),
    ],
)
def test_file_dialects_keep_every_text(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [record.text for record in read_records(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Très bon café à côté \u2013 5 €"), ("utf-16", "café"), ("cp932", "とても美味しいピザでした")],
)
def test_spreadsheet_encodings_are_decoded(tmp_path, encoding, text):
    (tmp_path / "a.csv").write_text(f"text,label\n{text},1\n", encoding)
    assert read_records(tmp_path / "a.csv") == [Record(text, "1")]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "Title\nText,Review Body,id\nx,y,z"), ("a.jsonl", '{"text": "x", "review_body": "y", "id": "z"}')],
)
def test_text_columns_override_conventional_names(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert read_records(path, ["review body"]) == [Record("y")]
    assert read_records(path, ["id", "text"]) == [Record(("z", "x"))]
    with pytest.raises(OnnxweldError, match="--text-column 'stars' is not in"):
        read_records(path, ["id", "stars"])


def test_messages_are_rendered_with_chat_template(tmp_path):
    directory, path = save_text_model(tmp_path / "model", "replies"), tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": [{"role": "user", "content": "w5 w6"}]}))
    model = load_model(directory / "model.onnx")

    def load_chat_samples():
        return load_samples(SampleSpec(path=path), model, create_synthesizer(model).signature, ModelAssets(directory))

    with pytest.raises(OnnxweldError, match="no chat template"):
        load_chat_samples()
    (directory / "chat_template.jinja").write_text(
        "w2 {{ messages[0].content }}{% if add_generation_prompt %} w3{% endif %}"
    )
    assert load_chat_samples().feeds[0]["input_ids"].tolist() == [[2, 5, 6, 3]]
