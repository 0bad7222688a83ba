"""Patch features from a frozen backbone. They propose grafts, and never decide validity."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.data.pixels import to_float
from cfimg.models.calling import copy_to_device
from cfimg.models.pretrained import load_timm

# Its features correspond between objects of different classes, and it needs no labels.
BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
_MIN_GRID_SIZE, _MAX_GRID_SIZE, _MIN_PIXELS_PER_PATCH = 8, 16, 6.4
_BATCH_SIZE = 8


def extract_features(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return unit patch features [N, G², F], and the class token's attention to them [N, G²].

    Images [N, C, H, W] are resized to a square grid of G × G patches, where G grows with H · W.
    """
    features, attention = zip(*map(_run_backbone, images.split(_BATCH_SIZE)), strict=True)
    return torch.cat(features), torch.cat(attention)


def to_rgb(images: Tensor) -> Tensor:
    pixels = to_float(images)
    return pixels if pixels.shape[1] == 3 else pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1)


def _run_backbone(images: Tensor) -> tuple[Tensor, Tensor]:
    from timm.layers import resample_abs_pos_embed

    backbone, pixels = _load_backbone(images.device), to_rgb(images)
    grid_size = round(math.sqrt(pixels[0, 0].numel()) / _MIN_PIXELS_PER_PATCH)
    grid_size = min(max(grid_size, _MIN_GRID_SIZE), _MAX_GRID_SIZE)
    mean, std = (
        pixels.new_tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    size = [grid_size * side for side in backbone.patch_embed.patch_size]
    resized = functional.interpolate((pixels - mean) / std, size, mode="bicubic", antialias=True)
    # The backbone's own forward pass accepts one input size only, and hides the attention.
    tokens = backbone.patch_embed.proj(resized).flatten(2).mT
    tokens = torch.cat([backbone.cls_token.expand(len(tokens), -1, -1), tokens], 1)
    tokens = tokens + resample_abs_pos_embed(backbone.pos_embed, [grid_size, grid_size])
    tokens, block = backbone.blocks[:-1](tokens), backbone.blocks[-1]
    projections = block.attn.qkv(block.norm1(tokens)).unflatten(2, (3, block.attn.num_heads, -1))
    logits = torch.einsum("nhd,nphd->nhp", projections[:, 0, 0], projections[:, 1:, 1])
    features = functional.normalize(backbone.norm(block(tokens))[:, 1:], dim=2)
    return features, (block.attn.scale * logits).softmax(2).sqrt().mean(1)


@cache
def _load_backbone(device: torch.device) -> Any:
    with torch.random.fork_rng(devices=[]):
        backbone = load_timm(BACKBONE)
    return copy_to_device(backbone, device)
