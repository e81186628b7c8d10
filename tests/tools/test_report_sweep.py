"""How the HTML report ranks runs, compares their settings, and draws them together."""

import json
import math
import re
import threading
from functools import partial
from itertools import count, takewhile

import pytest
import report_pages
from report_pages import charts

job, report = report_pages.job, report_pages.report


def section(page, name):
    (found,) = [each for each in page.all("section") if each.attributes["id"] == name]
    return found


def table(page):
    """The table's rows by the run's name, in order."""
    head, *rows = section(page, "runs").all("tr")
    return {
        row.texts("a", "name")[0]: dict(zip(head.texts("th"), row.texts("td"), strict=True))
        for row in rows
    }


def settings(page):
    names = section(page, "runs").texts("th", "setting")
    return {name: [row[name] for row in table(page).values()] for name in names}


def verdict(page):
    winner = section(page, "winner")
    return " ".join(winner.texts("h2") + winner.texts("p", "verdict"))


def lines(page, metric):
    """A chart's lines by their labels."""
    chart = charts(section(page, "metrics"))[metric]
    return {line.texts("title")[0]: line for line in chart.all("a")}


def spots(line, class_name="curve"):
    (path,) = line.all("path", class_name)
    return [tuple(map(float, spot.split())) for spot in re.split("[ML]", path.attributes["d"])[1:]]


def meta(document):
    return f"--meta={json.dumps(document)}"


# ---- Ranking ----


@pytest.mark.parametrize(
    ("rank_by", "order"),
    [(None, "cbda"), ("loss", "cbda"), ("loss:min", "acbd"), ("acc:max", "dabc")],
)
def test_the_winner_is_the_checkpoint_that_best_names(cli, store, add, report, rank_by, order):
    cli("policy", store, "a", "--keep-best=loss:min:9:2")
    add("a@1", "--tag=early", loss=0.5, acc=3)
    add("a@2", loss=4, acc=3)
    add("b@5", loss=1, acc=2)
    add("c@4", loss=1, acc=1)
    add("d@5", loss=1, acc=4)
    page = report(*([f"--rank-by={rank_by}"] if rank_by else []))
    best = cli.json("show", store, f"*@best:{rank_by}" if rank_by else "*@best")
    metric, word = ("acc", "highest") if rank_by == "acc:max" else ("loss", "lowest")
    value, step = best["metrics"][metric], best["step"]
    assert verdict(page) == f"{best['run']} has the {word} {metric}, {value:g}, at step {step}"
    assert section(page, "winner").texts("code") == [best["id"][:12]]
    assert [(name, row["#"]) for name, row in table(page).items()] == list(
        zip(order, "1234", strict=True)
    )
    assert [run.texts("h2")[0] for run in page.all("section", "run")] == list(order)


def test_a_removed_checkpoint_is_on_the_curve_but_does_not_win(cli, store, add, report):
    add("a@1", loss=1)
    add("a@2", loss=3)
    add("b@1", loss=2)
    cli("rm", store, "a@1")
    page = report("--rank-by=loss:min")
    assert verdict(page) == "b has the lowest loss, 2, at step 1"
    assert "a had 1 at step 1, but that checkpoint was removed" in section(page, "winner").text
    assert len(spots(lines(page, "loss")["#2 a: 3 at step 2"])) == 2


def test_runs_that_cannot_rank_come_last(add, report):
    add("bare@1")
    add("nan@1", loss=math.nan)
    add("runaway@1", loss=-math.inf)
    add("sound@1", loss=9)
    page = report("--rank-by=loss:min")
    assert [(row["#"], row["Run"].strip(), row["loss"]) for row in table(page).values()] == [
        ("1", "sound", "9"),
        ("", "bare", ""),
        ("", "nanNaN at 1", "NaN"),
        ("", "runaway-Infinity at 1", "-Infinity"),
    ]
    assert len(section(page, "metrics").all("path", "nan")) == 2


def test_the_commonest_rule_ranks_and_the_others_are_counted(cli, store, add, report):
    for name, rule, value in [("a", "acc:max", 3), ("b", "loss:min", 2), ("c", "loss:min", 1)]:
        cli("policy", store, name, f"--keep-best={rule}:1")
        add(f"{name}@1", loss=value, acc=value)
    page = report()
    assert list(table(page)) == ["c", "b", "a"]
    assert "rule of 1 run says otherwise" in section(page, "winner").text
    assert verdict(report("--rank-by=acc")) == "a has the highest acc, 3, at step 1"


def test_without_a_rule_no_direction_is_guessed(cli, store, add, report, tmp_path):
    add("a@1", loss=2)
    add("b@1", loss=1)
    page = report()
    assert verdict(page) == "Not ranked" and "--rank-by" in section(page, "winner").text
    assert set(lines(page, "loss")) == {"a: 2 at step 1", "b: 1 at step 1"}
    refused = partial(cli.fails, "report", store, "-o", tmp_path / "refused.html")
    assert "loss:min or loss:max" in refused("--rank-by=loss", status=2)
    assert "'mni' is no direction: give loss:min or" in refused("--rank-by=loss:mni", status=2)
    add("b@2", acc=1)
    for rule in ("los", "los:min", "los:mni"):
        assert refused(f"--rank-by={rule}").endswith("has the metric 'los' (metrics: loss, acc)")
    assert not (tmp_path / "refused.html").exists()


def test_a_damaged_log_leaves_the_runs_unranked(cli, store, add, report):
    cli("policy", store, "a", "--keep-best=loss:min:9")
    add("a@1", loss=2)
    earlier = set(store.glob("log/*/*/*"))
    add("b@1", loss=1)
    commit = max(set(store.glob("log/*/*/*")) - earlier)
    add("b@2", loss=3)
    commit.unlink()
    page = report()
    assert verdict(page) == "Not ranked" and "repair" in section(page, "winner").text


@pytest.mark.unsanitized
def test_a_run_that_is_still_improving_keeps_its_rank(job, report):
    job("done", {1: 1})
    job("live", {0: 0})
    finished = threading.Event()
    losses = ((step, -step) for step in takewhile(lambda _: not finished.is_set(), count(1)))
    trainer = threading.Thread(target=job, args=("live", losses, "latest"))
    trainer.start()
    try:
        pages = [report("--rank-by=loss:min") for _ in range(3)]
    finally:
        finished.set()
        trainer.join()
    for page in pages:
        assert re.fullmatch(r"live has the lowest loss, -?(\d+), at step \1", verdict(page))


def test_patterns_choose_the_runs(cli, store, add, report, tmp_path):
    for name, loss in {"base": 0, "sweep/a": 2, "sweep/b": 1, "other": 3}.items():
        add(f"{name}@1", loss=loss)
    page = report("other", "sweep/*", "sweep/a", "--rank-by=loss:min")
    assert list(table(page)) == ["sweep/b", "sweep/a", "other"]
    assert page.texts("dd")[:2] == ["3 of 4", "3 of 3"]
    refused = partial(cli.fails, "report", store, "-o", tmp_path / "refused.html")
    assert "sweep/b" in refused("base", "swep/*")
    assert "whole runs" in refused("sweep/*@best", status=2)


# ---- Settings ----


def test_only_settings_that_differ_get_a_column(add, report):
    add(
        "a@1",
        '--meta={"same": 1, "seed": 18446744073709551615, "tag": "x", "only": null, "n": 1e-3,'
        ' "optim": {"lr": 3e-4, "betas": [0.9, 0.95]}, "layers": [{"width": 8}], "q": "\\"1\\\\"}',
    )
    add(
        "b@1",
        '--meta={"same": 1.0, "seed": 18446744073709551614, "tag": "", "n": 0.001, "q": "\\"1\\\\",'
        ' "optim": {"betas": [0.9, 0.99], "lr": 0.01}, "layers": [{"width": 16}]}',
    )
    assert settings(report()) == {
        "layers.0.width": ["8", "16"],
        "optim.betas": ["[0.9, 0.95]", "[0.9, 0.99]"],
        "optim.lr": ["0.0003", "0.01"],
        "seed": ["18446744073709551615", "18446744073709551614"],
        "tag": ["x", '""'],
        "only": ["null", "\N{EN DASH}"],
    }


def test_what_changes_as_a_job_goes_is_no_setting(add, report):
    add("a@1", meta({"epoch": 1, "lr": 1, "batch": 8}), loss=2)
    add("a@2", meta({"epoch": 2, "lr": 1}), loss=1)
    add("b@1", meta({"epoch": 1, "lr": 2, "batch": 16}), loss=3)
    add("b@2", meta({"epoch": 2, "lr": 3}), loss=4)
    page = report("--rank-by=loss:min")
    assert settings(page) == {"batch": ["8", "16"], "lr": ["1", "2"]}
    assert section(page, "winner").texts("b", "chip") == ["batch 8", "lr 1"]
    assert section(page, "runs").texts("p", "note")[0].endswith(": epoch")


def test_many_settings_fold_and_labels_give_way(add, report):
    for number in (1, 2):
        add(f"r{number}@1", meta({"dir": f"out-{number}", **{f"k{i}": number for i in range(9)}}))
    page = report()
    assert list(settings(page)) == [*(f"k{i}" for i in range(8)), "Other settings"]
    assert section(page, "runs").all("details")[1].texts("p") == ["k8 2", "dir out-2"]


def test_long_values_keep_the_end_at_which_they_differ(add, report):
    paths = [f"/{'語' * 50}/trial-{number}" for number in (1, 2)]
    for number, path in enumerate(paths):
        add(f"r{number}@1", meta(path))
    page = report()
    assert settings(page) == {"metadata": ["/語語…語語語語/trial-1", "/語語…語語語語/trial-2"]}
    assert [span.attributes["title"] for span in section(page, "runs").all("span")] == paths


@pytest.mark.unsanitized
@pytest.mark.parametrize("hostile", ["'\"><img src=x>&lt;", "</title></svg><script>'\"&lt;" * 3])
def test_names_and_metadata_stay_text_in_the_comparison(cli, store, add, job, report, hostile):
    document = {hostile: {hostile: hostile}, **{f"{hostile}{i}": hostile for i in range(9)}}
    for step in (1, 2):
        progress = meta({**document, f"at{hostile}": step})
        add(f"{hostile}@{step}", progress, f"--metric={hostile}={step}")
    add(f"{hostile}@3", f"--metric={hostile}=nan")
    job("fork", {4: 1}, resume=f"{hostile}@2")
    cli("rm", store, f"{hostile}@1")
    page = report(f"--rank-by={hostile}:min")
    assert not {"script", "img"} & {element.tag for element in page.all()}
    assert not any("src" in element.attributes for element in page.all())
    assert verdict(page) == f"{hostile} has the lowest {hostile}, 2, at step 2"
    runs = section(page, "runs")
    assert runs.all("b", "chip alarm")[0].attributes["title"] == hostile
    assert hostile in [each.attributes.get("title", each.text) for each in runs.all()]
    assert hostile in charts(section(page, "metrics"))


# ---- Charts ----


@pytest.mark.unsanitized
def test_a_fork_names_its_parent_and_branches_from_its_curve(job, report):
    job("base", {1: 5, 2: 4, 3: 3})
    job("fork", {3: 2, 4: 1}, resume="base@2")
    page = report("--rank-by=loss:min")
    (chip,) = section(page, "runs").all("b", "chip fork")
    assert chip.text == "fork of base@2" and chip.text in table(page)["fork"]["Run"]
    assert section(page, chip.all("a")[0].attributes["href"][1:]).texts("h2") == ["base"]
    base, fork = lines(page, "loss").values()
    assert spots(fork, "curve branch") == [spots(base)[1], spots(fork)[0]]
    assert "fork of base@2" in table(report("fork"))["fork"]["Run"]


@pytest.mark.unsanitized
@pytest.mark.parametrize("sign", [1, -1])
def test_a_diverged_run_does_not_flatten_the_others(job, report, sign):
    job("sound", {1: 3, 2: 2, 3: 1})
    job("wild", {1: 3, 2: sign * 1e3, 3: sign * 1e30, 4: math.nan})
    page = report()
    chart = charts(section(page, "metrics"))["loss"]
    assert chart.texts("text", "y") == ["1", "1.5", "2", "2.5", "3"]
    assert chart.texts("p", "note")[0].endswith(": 1 run")
    wild, sound = (spots(line) for line in lines(page, "loss").values())
    assert wild[0] == sound[0] and wild[1][1] == wild[2][1]
    assert not sound[0][1] <= wild[1][1] <= sound[2][1]


def test_a_winner_far_ahead_stays_on_the_scale(add, report):
    for name, reward in {"a": 2, "b": 3, "c": 100}.items():
        add(f"{name}@1", reward=reward)
    chart = charts(section(report("--rank-by=reward:max"), "metrics"))["reward"]
    assert chart.texts("text", "y") == ["2", "5", "10", "20", "50", "100"]
    assert "log scale" in chart.text and not chart.all("p", "note")


def test_extreme_values_are_drawn_inside_the_comparison(add, report):
    series = {
        "nan": [math.nan] * 2,
        "zero": [0, 0],
        "huge": [-1.7e308, 1.7e308],
        "tiny": [5e-324, 1e-322],
        "wide": [1e307, 1.7e308],
    }
    for name in "ab":
        for i, step in enumerate([0, 2**63 - 1]):
            add(f"{name}@{step}", **{metric: values[i] for metric, values in series.items()})
    page = report()
    assert [len(lines(page, metric)) for metric in series] == [2] * 5
    assert not section(page, "metrics").all("p", "note")


@pytest.mark.unsanitized
def test_the_leaders_have_colours_and_each_line_is_tied_to_its_row(job, report):
    for number in range(10):
        job(f"r{number}", {1: 20, 2: 19 - number})
    page = report("--rank-by=loss:min")
    rows = [row.attributes["class"] for row in section(page, "runs").all("tr")[1:]]
    drawn = lines(page, "loss")
    assert list(drawn)[-1] == "#1 r9: 10 at step 2", "the winner is drawn on top"
    assert [line.attributes["class"] for line in reversed(drawn.values())] == rows
    assert [re.findall(r"\bc\d", row) for row in rows] == [[f"c{i}"] for i in range(1, 9)] + [
        [],
        [],
    ]
    assert "#sweep:has(.r10:hover) .r10" in page.texts("style")[0]
