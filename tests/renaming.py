"""The weights of transformers' ViT under the names that timm and torchvision give them."""

import torch

TIMM = {
    "cls": "cls_token", "position": "pos_embed", "patch": "patch_embed.proj.{}", "final": "norm.{}", "head": "head.{}",
    "block": "blocks.{}.", "qkv": "attn.qkv.{}", "attention.o_proj": "attn.proj.{}", "layernorm_before": "norm1.{}",
    "layernorm_after": "norm2.{}", "mlp.fc1": "mlp.fc1.{}", "mlp.fc2": "mlp.fc2.{}",
}  # fmt: skip
TORCHVISION = {
    "cls": "class_token", "position": "encoder.pos_embedding", "patch": "conv_proj.{}", "final": "encoder.ln.{}",
    "head": "heads.head.{}", "block": "encoder.layers.encoder_layer_{}.", "qkv": "self_attention.in_proj_{}",
    "attention.o_proj": "self_attention.out_proj.{}", "layernorm_before": "ln_1.{}", "layernorm_after": "ln_2.{}",
    "mlp.fc1": "mlp.0.{}", "mlp.fc2": "mlp.3.{}",
}  # fmt: skip


def renamed(module, names):
    old = module.state_dict()
    new = {names["cls"]: old["vit.embeddings.cls_token"], names["position"]: old["vit.embeddings.position_embeddings"]}
    outer = {"patch": "vit.embeddings.patch_embeddings.projection", "final": "vit.layernorm", "head": "classifier"}
    for kind in ("weight", "bias"):
        new |= {names[part].format(kind): old[f"{source}.{kind}"] for part, source in outer.items()}
        for index in range(len(module.vit.layers)):
            source, block = f"vit.layers.{index}", names["block"].format(index)
            new[block + names["qkv"].format(kind)] = torch.cat(
                [old[f"{source}.attention.{x}_proj.{kind}"] for x in "qkv"]
            )
            for part in ("attention.o_proj", "layernorm_before", "layernorm_after", "mlp.fc1", "mlp.fc2"):
                new[block + names[part].format(kind)] = old[f"{source}.{part}.{kind}"]
    return new
