from pathlib import Path
from unittest import mock

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
# What each must have found by its end.
CHECKS = {
    "images": "assert set(worst.index[:2]) == {6, 7}",
    "tables_and_series": "assert detector.predict(new)[1::2].all()\n"
    "assert time[2400] < events.loc[events['peak'].idxmax(), 'peak_at'] < time[2460]",
    "fewsome": "assert len(rows) == 6 and min(row['auc'] for row in rows) > 0.75",
    "neutral_ad": "assert len(rows) == 6 and min(row['auc'] for row in rows) > 0.75",
    "own_loss": "assert history[-1] < history[0] and min(row['auc'] for row in rows) > 0.7",
}


@pytest.mark.integration
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)


@pytest.mark.parametrize(("runtime", "extra"), [("gpu", "cuda"), ("tpu", "tpu"), ("cpu", "")])
def test_the_first_cell_installs_the_runtimes_extra_and_restarts(
    monkeypatch, tmp_path, runtime, extra
):
    (tmp_path / "fsjax").mkdir()  # As on Colab, where a clone looks like a namespace package.
    (tmp_path / "fsjax" / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    (cell,) = {nbformat.read(path, 4).cells[1].source for path in NOTEBOOKS}
    commands, shell = [], mock.Mock()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="restarts once"):
        patch.setattr("importlib.metadata.distributions", lambda name: [])
        patch.setattr("shutil.which", lambda name: runtime == "gpu")
        patch.setattr("os.environ", {"TPU_ACCELERATOR_TYPE": "v5e-1"} if runtime == "tpu" else {})
        patch.setattr("subprocess.check_call", commands.append)
        exec(cell, {"get_ipython": lambda: shell})
    assert commands[0][-1] == f"fsjax[{extra}] @ {(tmp_path / 'fsjax').as_uri()}"
    shell.kernel.do_shutdown.assert_called_once_with(restart=True)
