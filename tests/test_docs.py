"""The notebooks run, and so does the code in the docs."""

import json
import re
import shlex
import shutil

import nbclient
import nbformat
import pytest

import jaxdet
from jaxdet.cli.main import parse
from jaxdet.config import complete
from jaxdet.config_files import builtin_configs, file_and_variant
from jaxdet.sweeps.adaptive import Searcher
from jaxdet.sweeps.spaces import Search
from jaxdet.sweeps.trials import listed
from tests.references import GOLDEN, ROOT
from tests.samples import TINY_SSD, flags, run, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Their commands need no file of another system, and so are run. Those of the others are parsed.
RUN = ("sweeps", "analysis", "prediction", "export")


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    text = (
        "\n".join(blocks_of(page, "sh")).replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0")
    )
    return [shlex.split(line, comments=True) for line in re.findall(r"python main\.py (.*)", text)]


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.stem)
def test_each_commands_flags_and_fields_exist(page):
    for words in commands(page):
        given = parse(words)
        name, variant = file_and_variant(given.config or "ssd")
        if (name := name.removeprefix("configs/").removesuffix(".py")) in builtin_configs():
            jaxdet.load_config(f"{name}:{variant}", given.overrides if given.config else {})


@pytest.fixture
def newcomer(blocks, tmp_path, monkeypatch):
    """A folder with what the docs speak of."""
    monkeypatch.chdir(tmp_path)
    for name in "configs", "experiments":
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copytree(blocks / "JPEGImages", "photos")
    shutil.copytree(GOLDEN / "workdirs/v1_mask_rcnn/run", "runs/masks")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks_of(p, "python") or p.stem in RUN],
    ids=lambda page: page.stem,
)
def test_the_code_of_a_page_runs(page, newcomer, default_run):
    """Its commands, with training cut short, and then its Python."""
    for name in "ssd", "other":
        shutil.copytree(default_run, f"runs/{name}")
    write(newcomer / "large.png", jaxdet.open_dataset(split="val")[0].image.repeat(3, 0))
    for words in commands(page) if page.stem in RUN else ():
        status, _, said = run(*words, *(flags(TINY_SSD) if words[0] == "sweep" else ()))
        assert status == 0, said
    names = dict(config=jaxdet.load_config("yolo" if page.stem == "yolo" else "ssd"))
    for code in blocks_of(page, "python"):
        exec(compile(code, str(page), "exec"), names)
        config = complete(names.pop("get_config", lambda: names["config"])())
        space = names.pop("sweep", list)()
        for trial in (
            Searcher(space, {}).extremes()
            if isinstance(space, Search)
            else listed([*space], {}, [])
        ):
            trial.config(config, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/*.ipynb")), ids=lambda path: path.stem
)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear its outputs."
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=900)
    assert "image/png" in json.dumps(notebook)
