"""Writes tests/data/backbones.npz: what torchvision and transformers make of `probe` images.

pip install ".[peers]" && python -m tests.make_references
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

REFERENCES = Path(__file__).parent / "data" / "backbones.npz"
SHAPES = {
    "vgg3": [(28, 28), (32, 45)],
    "resnet18": [(128, 128)],
    "dinov2": [(224, 224), (70, 126)],
}
GENERATED, FAMILY_SHAPE = ("gated_dinov2", "registers", "vit", "bottleneck"), (112, 224)
PUBLISHED = (
    "timm/resnet50.a1_in1k",
    "timm/wide_resnet50_2.tv_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "facebook/dinov2-base",
    "facebook/dinov2-with-registers-small",
)


def probe(height, width):
    rows, columns, channels = np.indices((height, width, 3))
    waves = np.sin(rows * (channels + 1) / 3) * np.cos(columns * rows / 40 + channels)
    return (127.5 + 127.5 * waves).round().astype(np.uint8)[None]


def generate_tensors(shapes):
    """Returns a checkpoint's tensors from their names and shapes alone."""
    tensors = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape)
        is_scale = len(shape) == 1 and not name.endswith(("bias", "mean"))
        deviation = 0.1 if len(shape) in (1, 3) else np.prod(shape[1:]) ** -0.5
        tensors[name] = (is_scale + deviation * noise).astype(np.float32)
    return tensors


def build_family_references():
    """Returns each checkpoint's config, shapes and output: small generated ones, then published."""
    import timm
    import torch
    import transformers as t

    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 84}
    stages = {"embedding_size": 8, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 2, 1, 1]}
    small = {
        "gated_dinov2": t.Dinov2Model(t.Dinov2Config(**sizes, use_swiglu_ffn=True)),
        "registers": t.Dinov2WithRegistersModel(
            t.Dinov2WithRegistersConfig(**sizes, patch_size=14)
        ),
        "vit": t.ViTModel(t.ViTConfig(**sizes | {"image_size": 96}, intermediate_size=40), False),
        "bottleneck": t.ResNetModel(t.ResNetConfig(**stages)),
    }
    outputs = {}
    for name in [*small, *PUBLISHED]:
        if name.startswith("timm/"):
            model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
        else:
            model = small[name] if name in small else t.AutoModel.from_pretrained(name)
        if name in small:
            with tempfile.TemporaryDirectory() as directory:
                model.save_pretrained(directory)
                stored = safetensors.numpy.load_file(path := f"{directory}/model.safetensors")
                shapes = {key: x.shape for key, x in stored.items() if x.ndim}
                safetensors.numpy.save_file(
                    stored | generate_tensors(shapes), path, {"format": "pt"}
                )
                config = json.loads(Path(directory, "config.json").read_text())
                outputs[f"{name}.json"] = json.dumps([config, shapes])
                model = type(model).from_pretrained(directory)
        mean, std = (
            ([0.5] * 3,) * 2 if "vit" in name else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        )
        x = torch.tensor((probe(*FAMILY_SHAPE) / 255 - mean) / std).float().permute(0, 3, 1, 2)
        result = model.eval()(x, **{"interpolate_pos_encoding": True} if "vit" in name else {})
        if not name.startswith("timm/"):
            is_resnet = model.config.model_type == "resnet"
            result = (
                result.pooler_output.flatten(1) if is_resnet else result.last_hidden_state[:, 0]
            )
        outputs[name] = result.detach().numpy()
    return outputs


def main():
    import torch
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import Dinov2Model

    from fsjax.networks import weights

    vgg, resnet = torchvision.models.vgg16(), torchvision.models.resnet18().eval()
    missing = vgg.load_state_dict(
        load_file(weights._get_cached_path("vgg3")), strict=False
    ).missing_keys
    assert "features.14.weight" not in missing
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", weights.FILE)))
    leaky = [torch.nn.LeakyReLU() if isinstance(m, torch.nn.ReLU) else m for m in vgg.features[:17]]
    dino = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()

    def tokens(output):  # The class token at the end, and some of the tenth block's.
        return torch.cat([output.last_hidden_state[:, :1], output.hidden_states[10][:, ::23]], 1)

    networks = {
        "vgg3": lambda x: torch.nn.Sequential(*leaky)(x).permute(0, 2, 3, 1).flatten(1),
        "resnet18": resnet,
        "dinov2": lambda x: tokens(dino(x, output_hidden_states=True)),
    }
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    outputs = {}
    for name, shapes in SHAPES.items():
        for shape in shapes:
            x = normalise(torch.tensor(probe(*shape)).permute(0, 3, 1, 2) / 255)
            outputs[f"{name}{shape}"] = networks[name](x).detach().numpy()
    np.savez_compressed(REFERENCES, **outputs, **build_family_references())


if __name__ == "__main__":
    main()
