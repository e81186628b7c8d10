"""Reads the HTML report back with a parser, and saves runs for it to show."""

import ctypes as c
import re
from functools import partial
from html.parser import HTMLParser

import pytest


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, attributes, []

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, tag=None, class_name=None):
        found = []
        for child in self.children:
            if isinstance(child, Element):
                if tag in (None, child.tag) and class_name in (None, child.attributes.get("class")):
                    found.append(child)
                found += child.all(tag, class_name)
        return found

    def texts(self, tag=None, class_name=None):
        return [element.text for element in self.all(tag, class_name)]


class StrictParser(HTMLParser):
    """Builds a tree, and insists that every element is closed in order."""

    def __init__(self):
        super().__init__()
        self.open = [Element("page", {})]

    def handle_starttag(self, tag, attrs):
        element = Element(tag, dict(attrs))
        self.open[-1].children.append(element)
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def assert_drawn_inside(svg):
    _, _, width, height = map(float, svg.attributes["viewbox"].split())
    for element in svg.all():
        where = element.attributes
        assert re.fullmatch(r"[MLHVmlhvz\d. -]*", where.get("d", ""))
        assert all(0 <= float(where[name]) <= width for name in ("x", "cx") if name in where)
        assert all(0 <= float(where[name]) <= height for name in ("y", "cy") if name in where)


def read_report(cli, store, *args):
    path = store.with_name("report.html")
    cli("report", store, *args, "-o", path)
    parser = StrictParser()
    parser.feed(path.read_text(encoding="utf-8"))
    (page,) = parser.open
    for svg in page.all("svg"):
        assert_drawn_inside(svg)
    return page


@pytest.fixture
def report(cli, store):
    return partial(read_report, cli, store)


def charts(page):
    return {figure.texts("figcaption")[0]: figure for figure in page.all("figure")}


class Metric(c.Structure):
    _fields_ = (("name", c.c_char_p), ("value", c.c_double))


class SaveOptions(c.Structure):
    _fields_ = (
        ("struct_size", c.c_uint32),
        ("flags", c.c_uint32),
        ("metrics", c.POINTER(Metric)),
        ("metric_count", c.c_size_t),
        ("rest", c.c_void_p * 4),
    )


class ResumeOptions(c.Structure):
    _fields_ = (
        ("struct_size", c.c_uint32),
        ("mode", c.c_int),
        ("ref", c.c_char_p),
        ("rest", c.c_void_p * 4),
    )


@pytest.fixture
def job(cli_path, store):
    """Saves a loss at each step as a training job would; the command has no way to resume."""
    library = c.CDLL(str(cli_path.with_name("libchunkpoint.so")))
    library.ckpt_error_message.restype = c.c_char_p
    opened = c.c_void_p()

    def call(name, *args):
        assert getattr(library, name)(*args) == 0, library.ckpt_error_message()

    def train(name, losses, resume=None):
        run, resumed = c.c_void_p(), c.c_void_p()
        call("ckpt_run_open", c.byref(run), opened, name.encode(), None)
        if resume:
            options = ResumeOptions(c.sizeof(ResumeOptions), ref=resume.encode())
            call("ckpt_run_resume", c.byref(resumed), run, c.byref(options))
            library.ckpt_checkpoint_close(resumed)
        for step, loss in losses.items() if isinstance(losses, dict) else losses:
            options = SaveOptions(c.sizeof(SaveOptions), 0, c.pointer(Metric(b"loss", loss)), 1)
            call("ckpt_run_save", run, c.c_int64(step), None, c.c_size_t(0), c.byref(options))
        call("ckpt_run_close", run)

    call("ckpt_store_open", c.byref(opened), bytes(store), None)
    yield train
    library.ckpt_store_close(opened)
