"""One experiment to a workdir, on disk or in a bucket."""

import resource
import signal
import socket
import subprocess

import fsspec
import numpy as np
import pytest
from etils import epath
from etils.epath import backend as epath_backend
from gcp_storage_emulator.server import create_server

from fsjax import InputError, experiment
from fsjax.engine import loop
from fsjax.engine.chunks import Chunk
from fsjax.experiment.workdir import Workdir
from tests.experiment.test_running import build_command, make_cheap_config, read_results

pytestmark = pytest.mark.slow


def record_trained_runs(monkeypatch):
    trained, save = [], Workdir.save_histories

    def record_and_save(self, histories):
        trained.extend(histories)
        save(self, histories)

    monkeypatch.setattr(Workdir, "save_histories", record_and_save)
    return trained


def test_added_seeds_classes_and_values_train_only_the_new_runs(tmp_path, monkeypatch):
    experiment.train(make_cheap_config(sweep__alpha=(0.1,)), tmp_path / "grown")
    more = make_cheap_config(
        seeds=(2, 0, 1), data__normal_classes=(0, 1, 5), sweep__alpha=(0.5, 0.1)
    )
    fresh, trained = experiment.train(more, tmp_path / "fresh"), record_trained_runs(monkeypatch)
    grown = experiment.train(more, tmp_path / "grown")
    assert len(trained) == 18 - 4
    assert grown == [pytest.approx(row, abs=1e-4) for row in fresh]
    assert experiment.evaluate(tmp_path / "grown") == grown
    with pytest.raises(InputError, match="has a run that this config lacks"):
        experiment.train(make_cheap_config(sweep__alpha=(0.1,)), tmp_path / "grown")


@pytest.mark.parametrize("name", ["x_train", "x_test"])
def test_one_changed_pixel_is_refused(tmp_path, sample, name):
    arrays = {
        key: getattr(sample, key).copy() for key in ("x_train", "y_train", "x_test", "y_test")
    }
    np.savez(tmp_path / "data.npz", **arrays)
    config = make_cheap_config(data__source=str(tmp_path / "data.npz"))
    experiment.train(config, tmp_path / "run")
    arrays[name][-1, 3, 3] ^= 1
    np.savez(tmp_path / "data.npz", **arrays)
    for again in (lambda workdir: experiment.train(config, workdir), experiment.evaluate):
        with pytest.raises(InputError, match=rf"has changed \({name}\)"):
            again(tmp_path / "run")


@pytest.mark.integration
def test_of_two_processes_started_together_one_is_refused(tmp_path):
    alphas, alone = (0.1, 9.0), tmp_path / "alone"
    both = [subprocess.Popen(build_command(tmp_path, model__alpha=alpha)) for alpha in alphas]
    statuses = [process.wait(120) for process in both]
    assert sorted(statuses) == [0, 2]
    alpha = alphas[statuses.index(0)]
    # Also in a subprocess, since the number of devices changes the rounding.
    subprocess.run(build_command(alone, model__alpha=alpha), check=True)
    assert read_results(tmp_path) == read_results(alone)
    winner = make_cheap_config(model__alpha=alpha)
    assert experiment.train(winner, tmp_path) == experiment.train(winner, alone)


@pytest.mark.integration
def test_a_process_that_cannot_write_its_checkpoint_prints_one_line_and_resumes(tmp_path):
    def small_files_only():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    arguments = build_command(tmp_path, model__embedding_size=512)
    done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=small_files_only)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "File too large" in done.stderr and str(tmp_path) in done.stderr
    assert len(experiment.train(make_cheap_config(model__embedding_size=512), tmp_path)) == 4


def test_any_field_is_swept_and_each_shape_compiles_once(tmp_path, monkeypatch):
    traced, advance = [], loop.advance

    def counted(states, runs, *rest):
        traced.append(runs.method.embedding_size)
        return advance(states, runs, *rest)

    monkeypatch.setattr(loop, "advance", counted)
    rows = experiment.train(
        make_cheap_config(sweep__embedding_size=(5, 6), sweep__alpha=(0.1, 1.0)), tmp_path
    )
    assert sorted(traced) == [5, 6] and len(rows) == 16
    alone = experiment.train(
        make_cheap_config(model__embedding_size=6, model__alpha=1.0), tmp_path / "alone"
    )
    assert [row["auc"] for row in rows[-4:]] == pytest.approx(
        [row["auc"] for row in alone], abs=1e-4
    )


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A Cloud Storage emulator on the loopback address, reached through gcsfs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    # Anonymous, so that it looks for no credentials anywhere.
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon", "skip_instance_cache": True})
    yield fsspec.filesystem("gcs", use_listings_cache=False)
    epath_backend.fsspec_backend._get_filesystem.cache_clear()
    server.stop()


@pytest.mark.integration
def test_a_bucket_holds_the_workdir_and_an_upload_that_was_cut_short_is_made_again(
    bucket, tmp_path, monkeypatch
):
    config = make_cheap_config(engine__checkpoint_seconds=0.0)
    write = type(epath.Path("gs://bucket")).write_bytes
    monkeypatch.setattr(Chunk, "advance", lambda chunk, epochs, step=Chunk.advance: step(chunk, 2))

    def failing(path, content):
        if str(path).endswith("runs/0/uploaded"):
            raise OSError("connection lost")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="connection lost"):
        patch.setattr(type(epath.Path("gs://bucket")), "write_bytes", failing)
        experiment.train(config, "gs://bucket/run")
    assert any("unfinished/" in name for name in bucket.find("bucket"))
    rows = experiment.train(config, "gs://bucket/run")
    assert bucket.exists("bucket/run/results.csv") and not any(
        "unfinished/" in name for name in bucket.find("bucket")
    )
    assert not list(tmp_path.iterdir())
    assert experiment.evaluate("gs://bucket/run") == rows == experiment.train(config, "local")
    with pytest.raises(InputError, match="only be written to a local directory"):
        experiment.save("gs://bucket/run", 0, "gs://bucket/model")
    with pytest.raises(InputError, match="starts with gs://"):
        experiment.train(config, "gcs://bucket/run")


@pytest.mark.integration
def test_in_a_bucket_a_job_that_is_overtaken_stops_before_it_saves(bucket, monkeypatch):
    finish = Chunk.finish

    def overtaken(chunk):
        monkeypatch.setattr(Chunk, "finish", finish)
        bucket.rm_file("bucket/run/experiment.json")  # The other job looked before it was there.
        experiment.train(make_cheap_config(model__alpha=9.0), "gs://bucket/run")
        return finish(chunk)

    monkeypatch.setattr(Chunk, "finish", overtaken)
    with pytest.raises(InputError, match=r"another train\.py"):
        experiment.train(make_cheap_config(), "gs://bucket/run")
    stored = experiment.train(make_cheap_config(model__alpha=9.0), "gs://bucket/run")
    assert stored == experiment.train(make_cheap_config(model__alpha=9.0), "local")
