"""The table, page and dumps of `explain`."""

import re
import runpy
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import ferrule


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        hidden = self.first(x)
        hidden = hidden.relu()
        return self.second(hidden) + x


def spectrum(x):
    y = x.sin()
    values = torch.linalg.eigvalsh(y)
    return values.exp() + y


def line_of(function, offset):
    return f"test_explain.py:{function.__code__.co_firstlineno + offset}"


def rows(text):
    """The cells of each step, with all of its source lines in the last."""
    table = re.split(r"\n(?= *\d+  )", text.partition("\n\n")[0])[1:]
    return [re.split(r"  +", row.strip(), maxsplit=6) for row in table]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def edges(self):
        """The nodes that each arrow joins, from its height on the page."""
        tops = [float(a["y"]) for tag, a in self.tags if tag == "rect" and "class" not in a]
        paths = [re.findall(r"\d+", a["d"]) for _, a in self.tags if "marker-end" in a]
        return {
            tuple(sum(top <= float(y) for top in tops) - 1 for y in (path[1], path[-1]))
            for path in paths
        }


def test_table_has_each_kernel_with_its_lines_time_and_memory(capsys):
    assert ferrule.explain(Block(), (torch.randn(8, 16),)) is None
    text = capsys.readouterr().out
    first, second = rows(text)
    assert first[1].startswith("matmul+add") and "f32[8, 64]" in first[1]
    assert f"{line_of(Block.forward, 1)}  hidden = self.first(x)" in first[6]
    assert f"{line_of(Block.forward, 2)}  hidden = hidden.relu()" in first[6]
    assert line_of(Block.forward, 3) in second[6] and line_of(Block.forward, 1) not in second[6]
    assert (first[5], second[5]) == ("2.0 KiB", "512 B")
    assert first[4] == f"{(8 * 16 + 16 * 64 + 64) * 4 / 1024:.1f} KiB"
    assert all(re.fullmatch(r"[\d.]+ [um]s", row[2]) for row in (first, second))
    assert float(first[3][:-1]) + float(second[3][:-1]) == pytest.approx(100, abs=0.11)
    assert "8.3 KiB of weights" in text and "2.0 KiB of temporaries, 512 B of results" in text
    assert "2 kernels: " in text and "Nothing falls back" in text


@pytest.mark.filterwarnings("error:ferrule")
def test_says_what_fell_back_and_why(capsys, tmp_path):
    ferrule.explain(spectrum, (torch.randn(4, 4),), html=tmp_path / "page.html", dump=tmp_path)
    text = capsys.readouterr().out
    before, fallen, after = rows(text)
    assert "sin" in before[1] and "exp" in after[1]
    assert fallen[1] == "PyTorch: aten._linalg_eigh" and line_of(spectrum, 2) in fallen[6]
    assert "2 kernels and 1 operator in PyTorch" in text
    assert re.search(r"Part of the model.*\n  aten._linalg_eigh .*\(no lowering\)", text)
    assert Page(tmp_path / "page.html").edges() == {(0, 1), (1, 2), (2, 3), (1, 3), (3, 4)}
    assert "aten.sin" in (tmp_path / "program-1" / "graph.txt").read_text()
    assert "aten.exp" in (tmp_path / "program-2" / "graph.txt").read_text()


def test_says_why_a_model_cannot_be_captured(capsys, tmp_path):
    ferrule.explain(lambda x: x if x.sum() > 0 else -x, (torch.ones(3),), html=tmp_path / "a.html")
    for text in (capsys.readouterr().out, "".join(Page(tmp_path / "a.html").texts)):
        assert re.search(r"(?s)The whole model runs in PyTorch.*depends on a tensor's values", text)


def test_dumps_each_stage_also_of_a_cached_program(tmp_path):
    model, x = Block(), torch.randn(8, 16)
    ferrule.optimize(model, (x,))
    ferrule.explain(model, (), {"x": x}, dump=tmp_path / "new", html=tmp_path / "page.html")
    stages = {path.stem.lstrip("0123456789-") for path in (tmp_path / "new/program-1").iterdir()}
    assert stages >= {"graph", "import", "plan", "kernels"}
    assert Page(tmp_path / "page.html").edges() == {(0, 1), (1, 2), (0, 2), (2, 3)}


def test_changes_nothing_and_starts_each_run_from_the_same_state():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

        def forward(self, rows):
            rows[self.position] = torch.rand(3)  # out of range at a second call
            self.position += 1

    model, cache, generator = Cache(), torch.zeros(1, 3), torch.get_rng_state()
    ferrule.explain(model, (cache,))
    assert model.position.item() == 0 and not cache.any()
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("function", "x"), [(lambda x: x.t(), torch.ones(2, 3)), (torch.sin, torch.ones(0, 3))]
)
def test_model_with_nothing_to_compute(function, x, capsys, tmp_path):
    ferrule.explain(function, (x,), html=tmp_path / "page.html")
    assert "0 B of results" in capsys.readouterr().out


def test_exported_program_is_described_at_the_sizes_of_the_call(capsys):
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(Block(), (torch.randn(8, 16),), dynamic_shapes=shapes)
    ferrule.explain(exported, (torch.randn(4, 16),))
    assert [row[5] for row in rows(capsys.readouterr().out)] == ["1.0 KiB", "256 B"]


def test_page_is_self_contained_and_keeps_the_users_text_as_text(tmp_path):
    markup = "</td></svg><script>alert(1)</script>&amp;"
    source = tmp_path / '<b> & "model".py'
    source.write_text(f"def function(batch):\n    return batch[{markup!r}].sin()\n")
    function = runpy.run_path(str(source))["function"]
    function.__name__ = markup
    ferrule.explain(function, ({markup: torch.ones(3)},), html=tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "b", "link", "img"} & {tag for tag, _ in page.tags}
    assert all(attributes.get("href", "#")[0] == "#" for _, attributes in page.tags)
    shown = {markup, f"batch[{markup!r}]", f"return batch[{markup!r}].sin()", f"{source.name}:2 "}
    assert shown <= set(page.texts)


def test_bad_destinations(tmp_path):
    with pytest.raises(ferrule.Error, match="html must be a path"):
        ferrule.explain(torch.sin, (torch.ones(3),), html=True)
    with pytest.raises(ferrule.Error, match=r"cannot be written.*missing"):
        ferrule.explain(torch.sin, (torch.ones(3),), html=tmp_path / "missing" / "page.html")
