"""What the HTML report shows of the store, and of each run."""

import json
import math
import re
import resource

import numpy as np
import pytest
import report_pages
from report_pages import charts

job, report = report_pages.job, report_pages.report


def test_curves_mark_kept_removed_best_and_tagged(cli, store, add, report):
    policy = cli.json("policy", store, "sft", "--keep-last=1", "--keep-best=loss:min:1")
    add("sft@10", "--tag=warm", loss=4, acc=0.1)
    add("sft@20", loss=3, acc=0.2)
    add("sft@30", '--meta={"lr": 0.001}', loss=1, acc=0.3)
    add("sft@40", loss=2, acc=0.4)
    (run,) = report().all("section", "run")
    assert list(charts(run)) == ["loss", "acc"]
    loss = charts(run)["loss"]
    assert loss.texts(class_name="kept") == ["step 10: 4", "step 40: 2"]
    assert loss.texts(class_name="removed") == ["step 20: 3"]
    assert loss.texts(class_name="best") == ["step 30: 1"]
    assert loss.texts(class_name="tag") == ["warm"]
    assert charts(run)["acc"].all(class_name="best") == []
    assert run.all("p", "policy")[0].texts("b") == [row["rule"] for row in policy]

    def listed(which):
        return [row.texts("td") for row in run.all("details", which)[0].all("tr")[1:]]

    assert [(cells[0], cells[1].strip(), cells[2], cells[-1]) for cells in listed("kept-list")] == [
        ("40", "", "2", ""),
        ("30", "best loss", "1", '{"lr": 0.001}'),
        ("10", "warm", "4", ""),
    ]
    assert [cells[0] for cells in listed("removed-list")] == ["20"]


def test_marks_stand_where_the_axes_say(add, report):
    add("r@0", loss=0.2)
    add("r@5000", loss=1)
    chart = charts(report())["loss"]
    x = {label.text: label.attributes["x"] for label in chart.all("text", "x")}
    lines = [re.search(r" (.*)H", line.attributes["d"])[1] for line in chart.all("path", "grid")]
    y = dict(zip(chart.texts("text", "y"), lines, strict=True))
    assert list(y) == ["0.2", "0.4", "0.6", "0.8", "1"]
    marks = [(mark.attributes["cx"], mark.attributes["cy"]) for mark in chart.all("circle")]
    assert marks == [(x["0"], y["0.2"]), (x["5k"], y["1"])]


def test_tags_are_not_drawn_over_each_other(add, report):
    add("r@0", "--tag=far", loss=1)
    add("r@999", "--tag=older", loss=1)
    add("r@1000", "--tag=newer", loss=1)
    page = report()
    assert page.texts("text", "tag") == ["newer", "far"]
    assert page.texts("b", "chip blue") == ["newer", "older", "far"]


def test_storage_rises_and_falls(cli, store, add, report):
    for step in (1, 2, 3):
        add(f"r@{step}")
    cli("rm", store, "r@3")
    page = report()

    def heights(series):
        (line,) = page.all("path", series)
        floor, *rest = reversed([float(y) for y in re.findall(r"V([\d.]+)", line.attributes["d"])])
        return list(dict.fromkeys(floor - y for y in reversed(rest) if y != floor)), floor - rest[0]

    (one, two, three), now = heights("logical")
    assert (two / one, three / one) == pytest.approx((2, 3), rel=0.01) and now == two
    assert 0 < heights("stored")[1] < now


def test_the_headline_gives_what_is_on_disk(cli, store, make_safetensors, report):
    def save(step, **seeds):
        tensors = {
            name: np.random.default_rng(seed).integers(0, 256, 10**6, np.uint8)
            for name, seed in seeds.items()
        }
        cli("import", make_safetensors(tensors), store, f"r@{step}")

    def totals():
        page = report()
        return dict(zip(page.texts("dt"), page.texts("dd"), strict=True)), page.texts("p", "sizes")

    save(1, a=1, b=2, c=3, d=4)
    save(2, a=1, b=2, c=3, d=5)
    disk = cli.json("du", store)[-1]["disk_bytes"]
    saving = math.floor(100 - 100 * disk / 8e6)
    assert totals()[0]["On disk"] == f"{disk / 1e6:.2f} MB {saving}% saved"

    cli("rm", store, "r@1")
    save(3, a=1, b=2, c=3, d=6)
    max(store.glob("log/*/*/*")).unlink()
    shown, (run,) = totals()
    assert (shown["Logical size"], shown["Dead"], shown["Held"]) == ("4.00 MB", *["1.00 MB"] * 2)
    assert re.fullmatch(r"6\.\d\d MB", shown["On disk"])
    assert run == "4.00 MB logical, 6.00 MB on disk, 1.00 MB dead, 1.00 MB held"


def test_the_page_is_self_contained_and_names_stay_text(cli, store, add, report):
    name = "</style></svg><script>alert('x')</script><img src=x onerror=\"y\">&amp;"
    metadata = json.dumps({"note": name * 3})
    cli("policy", store, name, f"--keep-best={name}:min:1")
    add(f"{name}@1", f"--tag={name}", f"--metric={name}=1", "--meta", metadata)
    page = report()
    assert not {"script", "img", "link", "iframe"} & {element.tag for element in page.all()}
    assert all(link.attributes["href"].startswith("#") for link in page.all("a"))
    assert not re.search(r"url\(|@import", page.texts("style")[0])
    (run,) = page.all("section", "run")
    assert run.texts("h2") == run.texts("figcaption") == run.texts("text", "tag") == [name]
    assert metadata in run.texts("code")


def test_long_metadata_is_cut_between_characters(add, report):
    add("r@1", "--meta", json.dumps("語" * 5000, ensure_ascii=False))
    (run,) = report().all("section", "run")
    assert '"' + "語" * 666 in run.texts("code")
    assert "chunkpoint show prints the rest" in run.text


def test_awkward_values_are_drawn(add, report):
    series = {
        "some_nan": [math.nan, 1, math.inf],
        "all_nan": [math.nan] * 3,
        "constant": [0.5] * 3,
        "zero": [0] * 3,
        "extreme": [-1.7e308, 0, 1.7e308],
        "tiny": [5e-324, 1e-323, 0],
        "close": [1, 1 + 2**-52, 1],
        "near": [1, 1.00001, 1.00002],
        "decades": [1e-300, 1, 1e300],
    }
    for i, step in enumerate([0, 1, 2**63 - 1]):
        add(f"r@{step}", **{name: values[i] for name, values in series.items()})
    drawn = charts(report())
    for name, values in series.items():
        finite = sum(map(math.isfinite, values))
        assert len(drawn[name].all(class_name="kept")) == finite
        assert len(drawn[name].all(class_name="nan")) == 3 - finite
        labels = drawn[name].texts("text", "y")
        assert len(set(labels)) == len(labels) >= (2 if finite else 0)
    assert "log scale" in drawn["decades"].text


def test_one_point_and_no_metrics(add, report):
    add("one@7", loss=1)
    bare = add("plain@0")
    drawn = charts(report())
    assert drawn["loss"].texts(class_name="kept") == ["step 7: 1"]
    added = f"{bare['new_bytes'] / 1000:.1f} kB"
    assert drawn["Bytes added"].texts(class_name="kept") == [f"step 0: {added}"]


def test_metrics_past_the_limit_are_counted(add, report):
    add("r@1", **{f"m{i}": i for i in range(15)})
    page = report()
    assert len(charts(page)) == 12 and "3 more metrics" in page.text


def test_an_empty_store(cli, store, report, tmp_path):
    cli("policy", store, "r", "--keep-last=1")
    assert "no checkpoints yet" in report().text
    path = str(tmp_path / "again.html")
    assert cli.json("report", store, "-o", path) == {"path": path, "runs": 0, "checkpoints": 0}


def test_a_failed_write_leaves_no_half_page(cli, store, add, tmp_path):
    add("r@1")
    assert "No such file" in cli.fails("report", store, "-o", tmp_path / "absent" / "r.html")

    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    path = tmp_path / "r.html"
    assert "too large" in cli.fails("report", store, "-o", path, preexec_fn=small_files_only)
    assert not path.exists()


@pytest.mark.unsanitized
def test_a_rollback_branches_from_the_step_that_it_resumed(job, report):
    job("r", {1: 5, 2: 4, 3: 6, 4: 9})
    job("r", {3: 3, 4: 2}, resume="2")
    job("r", {5: 1}, resume="latest")
    page = report()
    chart = charts(page)["loss"]
    loss_at = {
        f"{mark.attributes['cx']} {mark.attributes['cy']}": int(mark.text.split()[-1])
        for mark in chart.all("circle")
    }

    def losses_along(class_name):
        (line,) = chart.all("path", class_name)
        return [loss_at[spot] for spot in line.attributes["d"].removeprefix("M").split("L")]

    assert losses_along("curve") == [5, 4, 3, 2, 1]
    assert losses_along("curve abandoned") == [4, 6, 9]
    assert page.texts("b", "chip").count("rolled back") == 2


@pytest.mark.unsanitized
def test_crowded_marks_shrink(job, report):
    job("long", dict.fromkeys(range(60), 1))
    job("short", dict.fromkeys(range(5), 1))
    long, short = (
        [float(mark.attributes["r"]) for mark in run.all("circle")]
        for run in report().all("section", "run")
    )
    assert len(long) == 60 and max(long) < min(short)


@pytest.mark.unsanitized
def test_many_runs_each_get_a_linked_section_of_bounded_size(cli, store, job, report):
    for number in range(100):
        job(f"sweep/{number:03}", {1: number + 1})
    job("sweep/000", dict.fromkeys(range(2, 31), 5), resume="latest")
    cli("tag", store, "sweep/000@3", "early")
    page = report("--rank-by=loss:min")
    sections = {f"#{run.attributes['id']}": run for run in page.all("section", "run")}
    links = page.all("a", "name")
    assert len(links) == 100
    for link in links[1:]:
        run = sections[link.attributes["href"]]
        assert run.texts("h2") == [link.text]
        assert run.texts("circle")[0] == f"step 1: {int(link.text[-3:]) + 1}"

    long = sections[links[0].attributes["href"]]
    steps = [int(row.texts("td")[0]) for row in long.all("tr")[1:]]
    assert steps == [*range(30, 8, -1), 3, 1] and "And 6 older" in long.text
    assert long.all("path", "dots of-kept")[0].attributes["d"].count("M") == 30
