"""Users' own modules, and checkpoints as other libraries write them."""

import json

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import nnx, traverse_util

from fsjax import Backbone, FewSOME, InputError, config, datasets, experiment, load
from fsjax.networks import weights
from fsjax.networks.backbones.registry import build_network, parse_description
from fsjax.networks.checkpoints import describe_backbone
from tests.make_references import GENERATED
from tests.networks.test_backbones import write_checkpoint

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3)).astype(np.float32)


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, pixels, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(8, (8, 8), 8)(pixels / 255))
        return nn.Dropout(0.5, deterministic=not train)(x)


class NNXNetwork(nnx.Module):
    def __init__(self, rngs):
        self.convolution = nnx.Conv(3, 8, (8, 8), 8, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, pixels):
        return self.dropout(self.norm(self.convolution(pixels / 255)))


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, pixels):
        return nn.BatchNorm(use_running_average=False)(pixels)


def apply_backbone(backbone):
    description = describe_backbone(backbone)
    variables = traverse_util.unflatten_dict(weights.load(description, "pretrained"), sep="/")
    return jax.jit(build_network(description, "float32").apply)(variables, PIXELS)


def initialize_linen(seed):
    variables = LinenNetwork().init(jax.random.key(seed), PIXELS, False)
    return jax.tree.map(lambda x: x + 0.1, variables)


def test_two_checkpoints_of_a_linen_module_each_run_in_inference_mode():
    checkpoints = [initialize_linen(seed) for seed in (0, 1)]
    described = [describe_backbone(Backbone(LinenNetwork(), x, None, 8, 16)) for x in checkpoints]
    for description, variables in zip(described, checkpoints, strict=True):
        expected = LinenNetwork().apply(variables, PIXELS, False).mean((1, 2))
        np.testing.assert_allclose(apply_backbone(description), expected, atol=1e-5)


def test_an_nnx_module_keeps_its_weights_trains_and_is_stored(tmp_path):
    module = NNXNetwork(nnx.Rngs(0))
    module(jnp.asarray(PIXELS))  # This moves the running statistics.
    backbone = Backbone(module, stride=8, image_size=16)
    actual = apply_backbone(backbone)
    assert not module.dropout.deterministic
    module.eval()
    np.testing.assert_allclose(actual, module(jnp.asarray(PIXELS)).mean((1, 2)), atol=1e-5)
    estimator = FewSOME(backbone=backbone, embedding_size=4, epochs=1, folds=0)
    estimator.fit(PIXELS.astype(np.uint8)).save(tmp_path / "model")
    trained = estimator.model_.variables["params"]["backbone"]["module"]["convolution.kernel"]
    assert 0 < np.abs(trained - module.convolution.kernel[...]).max() < 1e-3
    loaded = load(tmp_path / "model", backbone=Backbone(NNXNetwork(nnx.Rngs(1)), None, None, 8, 16))
    x = PIXELS[:, ::-1].astype(np.uint8)
    np.testing.assert_array_equal(loaded.decision_function(x), estimator.decision_function(x))


@pytest.mark.parametrize(
    ("module", "select", "message"),
    [
        (LinenNetwork(), lambda x: {"params": x["params"]}, "has no batch_stats/BatchNorm_0/mean"),
        (LinenNetwork(), lambda x: x["params"], "has no"),
        (AlwaysTraining(), lambda x: None, "must run in inference mode"),
        (LinenNetwork, lambda x: None, "expected an instance"),
    ],
)
def test_an_unusable_backbone_is_refused(module, select, message):
    with pytest.raises(InputError, match=message):
        apply_backbone(Backbone(module, select(initialize_linen(0)), stride=8, image_size=16))


def rewrite_tensors(directory, rewrite):
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    safetensors.numpy.save_file(dict(rewrite(tensors)), directory / "model.safetensors")


def rename_as_transformers_5(tensors):
    for name, tensor in tensors.items():
        for old, new in (("query", "q"), ("key", "k"), ("value", "v")):
            name = name.replace(f"attention.attention.{old}", f"attention.{new}_proj")
        name = name.replace("attention.output.dense", "attention.o_proj")
        if "weights_in" in name:
            for part, half in zip(("gate_proj", "up_proj"), np.split(tensor, 2), strict=True):
                yield name.replace("weights_in", part), half
        else:
            yield name.replace("weights_out", "down_proj"), tensor


@pytest.mark.parametrize("name", GENERATED[:3])
def test_transformers_5_names_load_the_same_weights(tmp_path, name):
    def load_weights():
        return weights.load(describe_backbone(tmp_path), "pretrained")

    write_checkpoint(tmp_path, name)
    expected = load_weights()
    rewrite_tensors(tmp_path, rename_as_transformers_5)
    jax.tree.map(np.testing.assert_array_equal, load_weights(), expected)
    rewrite_tensors(tmp_path, lambda x: {k: v for k, v in x.items() if "q_proj.bias" not in k})
    assert not load_weights()["frozen/0/attention.attention.query.bias"].any()
    rewrite_tensors(tmp_path, lambda x: {k.replace("k_proj", "other"): v for k, v in x.items()})
    with pytest.raises(InputError, match=r"has no \w+/0/attention\.attention\.key"):
        load_weights()


def test_the_configs_preprocessing_is_followed_and_another_activation_refused(tmp_path):
    write_checkpoint(tmp_path, next(name for name in GENERATED if "dinov2" in name))
    preprocessing = {"do_normalize": False, "image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    options = parse_description(describe_backbone(tmp_path)).options
    assert (options["mean"], options["std"]) == ([0, 0, 0], [1, 1, 1])
    with pytest.raises(InputError, match="is a file; expected the directory"):
        describe_backbone(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    changes = {"hidden_act": "relu", "use_swiglu_ffn": False}
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(InputError, match="hidden_act is relu"):
        describe_backbone(tmp_path)


@pytest.mark.slow
def test_a_workdir_keeps_its_commit_when_the_hub_has_a_newer_one(tmp_path, monkeypatch):
    old_commit, new_commit = "a" * 40, "b" * 40
    for commit in (old_commit, new_commit):
        (tmp_path / commit).mkdir()
        write_checkpoint(tmp_path / commit, "vit")
    rewrite_tensors(tmp_path / new_commit, lambda tensors: ((k, -x) for k, x in tensors.items()))
    branches = {None: old_commit}

    def download(repository, name, revision):
        assert repository == "owner/model"
        return tmp_path / (revision or branches[None]) / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    settings = config.defaults("memory")
    settings.data.source = datasets.from_arrays(
        "parts", X=PIXELS.astype(np.uint8), y=np.arange(6) == 5
    )
    settings.data.shuffle, settings.seeds = False, (0,)
    settings.features.update(name="backbone", backbone="owner/model", size=32)
    experiment.train(settings, tmp_path / "resumed")
    branches[None], settings.seeds = new_commit, (0, 1)
    for name in ("resumed", "new"):
        experiment.train(settings, tmp_path / name)
    first, resumed, new = (
        experiment.load_run(tmp_path / name, index).scores
        for name, index in (("resumed", 0), ("resumed", 1), ("new", 1))
    )
    np.testing.assert_allclose(resumed, first, rtol=1e-4)
    assert not np.allclose(new, first, rtol=1e-2)
    del branches[None]  # Testing the stored runs must not ask for the latest commit.
    assert len(experiment.evaluate(tmp_path / "resumed")) == 2
