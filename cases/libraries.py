"""Other people's architectures beside eager PyTorch: python -m cases.libraries [NAME ...]

It needs timm, torchvision, transformers, diffusers, monai and torch_geometric, and downloads nothing. Each model is
small, in training mode with its default dropout, and has the call and the loss that its library documents. It is built
from a batch of 3, and compared at 5 and at 2. The exit status is 1 if any result is wrong, if a refusal is not clear,
or if fewer than 95% match.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from cases import surveying
from cases.oracle import assert_trains_as_eager

LEAST = {"architectures": {"fx": 0.95, "onnx": 0.95}}
CLASSES, VOCABULARY, LENGTH = 5, 64, 10
ENTRIES = {}


@dataclass
class Case:
    """``batch`` gives the keyword arguments for a number of rows. With a ``loss``, one of them is the "target"."""

    model: nn.Module
    batch: Callable[[int], dict]
    loss: Callable | None = None
    dynamic_shapes: dict | None = None


def _enter(library, name, make, *args, **kwargs):
    ENTRIES[f"architectures/{library}/{name}"] = functools.partial(make, *args, **kwargs)


def _classes(rows, *shape):
    return torch.randint(CLASSES, (rows, *shape))


def _classifier(model, *shape):
    return Case(model, lambda n: {"x": torch.randn(n, *shape), "target": _classes(n)}, F.cross_entropy)


def _timm(name, side=64, **options):
    import timm

    return _classifier(timm.create_model(name, num_classes=CLASSES, **options), 3, side, side)


_ONE_EACH = (1, 1, 1, 1)
_TINY_VIT = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 2}
_TINY_SWIN = {"img_size": 64, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
for _name, _options in {
    "test_resnet": {},
    "test_efficientnet": {"drop_path_rate": 0.1},
    "test_nfnet": {},
    "convnextv2_atto": {"depths": _ONE_EACH, "dims": (16, 16, 32, 32)},
    "test_vit": {"img_size": 64, "depth": 2},
    "swin_tiny_patch4_window7_224": _TINY_SWIN,
    "swinv2_tiny_window8_256": _TINY_SWIN,
    "beit_base_patch16_224": _TINY_VIT,
    "eva02_tiny_patch14_224": _TINY_VIT | {"img_size": 56, "side": 56},
    "xcit_nano_12_p16_224": _TINY_VIT,
    "mobilevit_xxs": {},
    "resnest14d": {},
}.items():
    _enter("timm", _name, _timm, _name, **_options)


def _torchvision(name, **options):
    import torchvision

    return _classifier(torchvision.models.get_model(name, num_classes=CLASSES, **options), 3, 64, 64)


def _densenet():
    from torchvision.models import DenseNet

    return _classifier(DenseNet(8, (2, 2), 16, num_classes=CLASSES, memory_efficient=True), 3, 32, 32)


def _lraspp():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)
    return Case(
        model,
        lambda n: {"input": torch.randn(n, 3, 64, 64), "target": _classes(n, 64, 64)},
        lambda output, target: F.cross_entropy(output["out"], target),
    )


_enter("torchvision", "squeezenet1_1", _torchvision, "squeezenet1_1")
_enter("torchvision", "shufflenet_v2_x0_5", _torchvision, "shufflenet_v2_x0_5")
_enter("torchvision", "densenet", _densenet)
_enter("torchvision", "lraspp", _lraspp)


def _ids(rows, length=LENGTH):
    return torch.randint(3, VOCABULARY, (rows, length))


def _text(rows):
    """The first row is padded."""
    mask = torch.ones(rows, LENGTH, dtype=torch.int64)
    mask[0, -3:] = 0
    return {"input_ids": _ids(rows) * mask, "attention_mask": mask}


def _language(rows):
    batch = _text(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _transformers(name, batch, **options):
    import transformers

    kind = getattr(transformers, name)
    return Case(kind(kind.config_class(**options)), batch)


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _TOKENS | _BLOCKS | {"num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TWO_STACKS = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
for _name, _options in {
    "Qwen3ForCausalLM": _DECODER | {"head_dim": 8},
    "Gemma2ForCausalLM": _DECODER | {"head_dim": 8, "sliding_window": 4},
    "BloomForCausalLM": _TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "OPTForCausalLM": _TOKENS | {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 4, "output_router_logits": True},
    "Qwen2MoeForCausalLM": _DECODER | _EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 16},
    "GptOssForCausalLM": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "DeepseekV3ForCausalLM": _DECODER
    | _EXPERTS
    | _LATENT
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "MambaForCausalLM": _TOKENS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2},
    "Mamba2ForCausalLM": _TOKENS
    | {
        "hidden_size": 16,
        "state_size": 4,
        "num_hidden_layers": 2,
        "num_heads": 4,
        "head_dim": 8,
        "n_groups": 1,
        "chunk_size": 4,
    },
    "ModernBertForMaskedLM": _TOKENS | _BLOCKS | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 4},
    "DebertaV2ForMaskedLM": _TOKENS
    | _BLOCKS
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "FNetForMaskedLM": _TOKENS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    "BartForConditionalGeneration": _TOKENS | _TWO_STACKS,
}.items():
    _enter("transformers", _name, _transformers, _name, _language, **_options)


def _speech(rows):
    labels = _ids(rows, 4)
    labels[0, -2:] = -100
    mask = (torch.arange(400) < torch.randint(300, 401, (rows, 1))).long()
    return {"input_values": torch.randn(rows, 400) * mask, "attention_mask": mask, "labels": labels}


def _images(rows):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


_WAVES = {"conv_dim": (16, 16), "conv_kernel": (10, 4), "conv_stride": (5, 2), "num_conv_pos_embeddings": 8}
_PATCHES = _BLOCKS | {"image_size": 32, "patch_size": 8}
_STAGES = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "sr_ratios": [2, 1],
    "hidden_sizes": [8, 16],
    "num_attention_heads": [1, 2],
}
for _name, (_batch, _options) in {
    # SpecAugment draws from NumPy, which is refused.
    "Wav2Vec2ForCTC": (_speech, _TOKENS | _BLOCKS | _WAVES | {"apply_spec_augment": False}),
    "WhisperForConditionalGeneration": (
        lambda n: {"input_features": torch.randn(n, 8, 20), "labels": _ids(n, 5)},
        _TOKENS | _TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
    ),
    "CLIPModel": (
        lambda n: _text(n) | _images(n) | {"return_loss": True},
        {"text_config": _TOKENS | _BLOCKS, "vision_config": _PATCHES, "projection_dim": 16},
    ),
    "SegformerForSemanticSegmentation": (
        lambda n: _images(n) | {"labels": _classes(n, 32, 32)},
        _STAGES
        | {
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 16,
            "num_labels": CLASSES,
        },
    ),
    "ViTMAEForPreTraining": (
        _images,
        _PATCHES | {f"decoder_{name}": size for name, size in _BLOCKS.items()},
    ),
    "GPT2ForSequenceClassification": (
        lambda n: _text(n) | {"labels": _classes(n)},
        _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "num_labels": CLASSES},
    ),
    "PatchTSTForPrediction": (
        lambda n: {"past_values": torch.randn(n, 16, 2), "future_values": torch.randn(n, 4, 2)},
        {
            "num_input_channels": 2,
            "context_length": 16,
            "prediction_length": 4,
            "patch_length": 4,
            "patch_stride": 4,
            "d_model": 16,
            "ffn_dim": 32,
            "num_hidden_layers": 2,
            "loss": "nll",
        },
    ),
}.items():
    _enter("transformers", _name, _transformers, _name, _batch, **_options)


def _diffusers(name, shape, first="sample", more=lambda rows: {"timestep": torch.randint(1000, (rows,))}, **options):
    import diffusers

    def batch(rows):
        return {first: torch.randn(rows, *shape), **more(rows), "target": torch.randn(rows, *shape)}

    return Case(getattr(diffusers, name)(**options), batch, lambda output, target: F.mse_loss(output.sample, target))


def _with_text(rows):
    return {"timestep": torch.randint(1000, (rows,)), "encoder_hidden_states": torch.randn(rows, 6, 16)}


def _with_classes(rows):
    return {"timestep": torch.randint(1000, (rows,)), "class_labels": _classes(rows)}


_UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_CODERS = _UNET | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
for _name, (_arguments, _options) in {
    "UNet2DModel": (
        [(3, 16, 16)],
        _UNET
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    ),
    "UNet2DConditionModel": (
        [(4, 8, 8), "sample", _with_text],
        _UNET
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 16,
            "attention_head_dim": 2,
        },
    ),
    "AutoencoderKL": ([(3, 16, 16), "sample", lambda rows: {"sample_posterior": True}], _CODERS),
    "VQModel": ([(3, 16, 16), "sample", lambda rows: {}], _CODERS | {"num_vq_embeddings": 16}),
    "DiTTransformer2DModel": (
        [(4, 8, 8), "hidden_states", _with_classes],
        {
            "num_attention_heads": 2,
            "attention_head_dim": 8,
            "num_layers": 2,
            "sample_size": 8,
            "num_embeds_ada_norm": CLASSES,
        },
    ),
}.items():
    _enter("diffusers", _name, _diffusers, _name, *_arguments, **_options)


def _monai(name, loss, shape, first="x", **options):
    import monai

    def batch(rows):
        return {first: torch.randn(rows, 1, *shape), "target": _classes(rows, 1, *shape)}

    model = getattr(monai.networks.nets, name)(spatial_dims=len(shape), in_channels=1, out_channels=CLASSES, **options)
    return Case(model, batch, getattr(monai.losses, loss)(to_onehot_y=True, softmax=True))


def _registration():
    import monai

    smoothness = monai.losses.BendingEnergyLoss()
    similarity = monai.losses.LocalNormalizedCrossCorrelationLoss(spatial_dims=2)
    backbone = monai.networks.nets.VoxelMorphUNet(2, 2, 8, channels=(4, 4, 4, 4), final_conv_channels=(4,))

    def batch(rows):
        return {name: torch.randn(rows, 1, 16, 16) for name in ("moving", "fixed", "target")}

    model = monai.networks.nets.VoxelMorph(backbone, integration_steps=2, spatial_dims=2)
    return Case(model, batch, lambda output, target: similarity(output[0], target) + smoothness(output[1]))


_LEVELS = {"channels": (4, 8, 16), "strides": (2, 2)}
_enter("monai", "UNet", _monai, "UNet", "DiceCELoss", (16, 16, 16), **_LEVELS, num_res_units=2)
_enter("monai", "AttentionUnet", _monai, "AttentionUnet", "DiceFocalLoss", (16, 16), **_LEVELS)
_enter("monai", "SegResNet", _monai, "SegResNet", "GeneralizedDiceLoss", (8, 8, 8), blocks_down=(1, 1), blocks_up=(1,))
_enter(
    "monai",
    "UNETR",
    _monai,
    "UNETR",
    "TverskyLoss",
    (32, 32),
    "x_in",
    img_size=32,
    feature_size=4,
    hidden_size=16,
    mlp_dim=16,
    num_heads=2,
)
_enter("monai", "VoxelMorph", _registration)


def _graph(rows):
    """Ten nodes for each row. Some edges are loops, and some nodes have no edge."""
    return {"x": torch.randn(10 * rows, 6), "edge_index": torch.randint(10 * rows, (2, 23 * rows))}


_ANY = torch.export.Dim.AUTO
_GRAPH_AXES = {"x": {0: _ANY}, "edge_index": {1: _ANY}}


def _node_classifier(name, **options):
    from torch_geometric.nn import models

    model = getattr(models, name)(6, 8, num_layers=2, out_channels=CLASSES, dropout=0.1, **options)
    return Case(model, lambda n: _graph(n) | {"target": _classes(10 * n)}, F.cross_entropy, _GRAPH_AXES)


class _GraphClassifier(nn.Module):
    def __init__(self):
        from torch_geometric.nn import TransformerConv

        super().__init__()
        self.convolution, self.head = TransformerConv(6, 4, heads=2), nn.Linear(16, CLASSES)

    def forward(self, x, edge_index, batch):
        from torch_geometric.nn import global_max_pool, global_mean_pool

        x = self.convolution(x, edge_index).tanh()
        return self.head(torch.cat([global_mean_pool(x, batch), global_max_pool(x, batch)], 1))


def _graph_classifier():
    def batch(rows):
        return _graph(rows) | {"batch": torch.arange(10 * rows) // 10, "target": _classes(rows)}

    return Case(_GraphClassifier(), batch, F.cross_entropy, _GRAPH_AXES | {"batch": {0: _ANY}})


for _name, _options in {"GCN": {}, "GraphSAGE": {}, "GAT": {"heads": 2}, "GIN": {}, "EdgeCNN": {}}.items():
    _enter("torch_geometric", _name, _node_classifier, _name, **_options)
_enter("torch_geometric", "graph_classifier", _graph_classifier)


def judge(name):
    torch.manual_seed(0)
    case = ENTRIES[name]()
    case.model.train()
    for parameter in case.model.parameters():  # a layer of zeros would hide all that is behind it
        parameter.data += 0.02 * torch.randn_like(parameter)
    example, *batches = (case.batch(rows) for rows in (3, 5, 2))
    target = example.pop("target", None)

    def loss(model, target, **inputs):
        return case.loss(model(**inputs), target)

    def compare(trainer):
        model = copy.deepcopy(case.model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        assert_trains_as_eager(trainer, model, optimizer, batches, case.loss and loss, draws=True, ties=2)

    options = {"loss": case.loss, "target": target, "dynamic_shapes": case.dynamic_shapes}
    return surveying.outcomes(case.model, compare, kwargs=example, optimizer={"name": "sgd", "lr": 1e-3}, **options)


if __name__ == "__main__":
    surveying.main(__doc__, lambda: ENTRIES, judge, LEAST)
