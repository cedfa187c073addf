import pytest

from pplflow.config.errors import InputError
from pplflow.config.loading import Flags, load_config, with_models

CORPUS = "corpora: [{path: a.txt}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, folder="project"):
        (tmp_path / folder).mkdir(exist_ok=True)
        file = tmp_path / folder / "suite.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(file, flags)

    return load


def test_paths_start_at_the_file_and_flags_at_the_working_folder(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = CORPUS + "store: out\nseries: [{checkpoints: [runs/checkpoint-*, org/model@v1]}]"

    config = load(text)
    flagged = load(text, Flags(store="mine", corpora=["b.txt"], models=["./m"]))

    assert config.store == f"{tmp_path}/project/out"
    assert config.corpora[0].path == f"{tmp_path}/project/a.txt"
    assert config.series[0].checkpoints == [f"{tmp_path}/project/runs/checkpoint-*", "org/model@v1"]
    assert flagged.store == f"{tmp_path}/mine"
    assert flagged.corpora[0].path == f"{tmp_path}/b.txt"
    assert flagged.series[0].checkpoints == [f"{tmp_path}/m"]


def test_the_store_comes_from_flag_file_environment_then_default(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(None, Flags(corpora=["a.txt"])).store == f"{tmp_path}/pplflow-store"
    monkeypatch.setenv("PPLFLOW_STORE", "/from/environment")
    assert load(CORPUS).store == "/from/environment"
    assert load(CORPUS + "store: /from/file").store == "/from/file"
    assert load(CORPUS + "store: /from/file", Flags(store="/from/flag")).store == "/from/flag"


def test_a_flag_changes_one_setting_and_keeps_the_rest(load):
    flags = Flags(scoring_settings={"stride": 8, "window": None})
    scoring = load(CORPUS + "scoring: {window: 32, stride: 16}", flags).scoring
    assert (scoring.window, scoring.stride) == (32, 8)


def test_a_flag_for_a_label_replaces_the_files_way_of_finding_it(load):
    flags = Flags(corpus_settings={"language_field": "lang", "domain_field": None})
    [corpus] = load("corpora: [{path: a.txt, language: en, domain: law}]", flags).corpora
    assert (corpus.language, corpus.language_field, corpus.domain) == (None, "lang", "law")


def test_a_tilde_that_is_no_home_is_part_of_a_name(load, tmp_path):
    assert load(CORPUS + "store: ~no-such-user").store == f"{tmp_path}/project/~no-such-user"


def test_a_glob_that_the_shell_expanded_is_named_as_the_cause():
    with pytest.raises(InputError, match="put quotes around a glob"):
        load_config("b.jsonl", Flags(corpora=["a.jsonl"]))


def test_a_model_stays_in_the_series_whose_glob_covers_it(load, tmp_path):
    folder = tmp_path / "odd [1]"
    for name in ("runs/checkpoint-1", "other"):
        (folder / name).mkdir(parents=True)
    config = load(CORPUS + "series: [{name: main, checkpoints: runs/checkpoint-*}]", folder=folder)

    chosen = with_models(config, ["runs/checkpoint-1", "other"], folder)

    assert [(series.name, series.checkpoints) for series in chosen.series] == [
        ("main", [f"{folder}/runs/checkpoint-1"]),
        (None, [f"{folder}/other"]),
    ]


def test_scalars_stay_as_they_were_typed(load):
    config = load("name: 007\ncorpora: [{path: a.txt, language: no, domain: 2020-01-02}]")
    assert (config.suite, config.corpora[0].language, config.corpora[0].domain) == (
        "007",
        "no",
        "2020-01-02",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    text = "name: ü\n" + CORPUS
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CORPUS + "scoring: {windw: 8}", "unknown key 'scoring.windw'"),
        (CORPUS + "series: [{checkpoint: a}]", "unknown key 'series.0.checkpoint'"),
        ("copora: [{path: a.txt}]", "unknown key 'copora'"),
        ("name: a", "no corpus"),
        (CORPUS + "scoring: {window: 8, stride: 9}", "stride 9 is above the window of 8"),
        (CORPUS + "scoring: {window: 1.5}", "scoring.window"),
        (CORPUS + "scoring: {temperature: 0}", "scoring.temperature"),
        (CORPUS + "scoring: {protocol: slide}", "'sliding'"),
        (CORPUS + "name: a\nname: b", "line 3: key 'name' is given twice"),
        (CORPUS + "scoring:\n\twindow: 8", "line 3"),
        (CORPUS + "name: !!python/name:os.system", "line 2"),
        ("corpora: [{path: a/x.txt}, {path: b/x.txt}]", "2 corpora are called 'x'"),
        ("corpora: ['*.jsonl', ../project.txt]", "2 corpora are called 'project'"),
        ("corpora:\n- path: *.jsonl", "put quotes around a glob"),
        ("corpora: a.txt", "corpora"),
        (CORPUS + "name: !!int x", "'x'"),
        ("", "holds no settings"),
        (b"name: caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(load, text, cause):
    with pytest.raises(InputError) as caught:
        load(text)
    assert cause in str(caught.value)
    assert "\n" not in str(caught.value)


def test_no_credential_reaches_the_json_that_prefect_records(load, monkeypatch):
    config = load("corpora: [{path: 'https://me:secret@127.0.0.1/a.jsonl?signature=secret'}]")
    assert "secret" not in config.model_dump_json()
    with pytest.raises(InputError, match="environment") as caught:
        load(CORPUS + "store: s3://me:secret@bucket")
    assert "secret" not in str(caught.value)
    monkeypatch.setenv("PPLFLOW_STORE", "s3://me:secret@bucket")
    with pytest.raises(InputError, match="environment"):
        load(CORPUS)
