"""Tiny transformers models, their outputs, and what their folders hold."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file

IDS = torch.tensor([[1, 5, 7, 2]])
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**SMALL, "vocab_size": 32, "num_key_value_heads": 2}
VISION = {**SMALL, "image_size": 8, "patch_size": 4}


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **settings))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=32))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=3))


def llava():
    vision, text = hf.CLIPVisionConfig(**VISION), hf.LlamaConfig(**TEXT)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=31)
    return hf.LlavaForConditionalGeneration(config)


def t5():
    config = hf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, vocab_size=32)
    return hf.T5ForConditionalGeneration(config)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SMALL, vocab_size=32))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**VISION))


def output(model):
    inputs = {"input_ids": IDS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(0, 1, 192).view(1, 3, 8, 8)}
    with torch.no_grad():
        return model.eval()(**inputs)[0]


def contents(folder):
    paths = [path for path in folder.rglob("*.*") if path.name != "README.md"]
    return {
        str(path.relative_to(folder)): json.loads(path.read_text())
        if path.suffix == ".json"
        else {name: (t.dtype, t.tolist()) for name, t in load_file(path).items()}
        for path in paths
    }
