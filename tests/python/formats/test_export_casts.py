"""Exports with a dtype, compared with what the model's own library gives when asked for it."""

import json
import random
import threading

import chunkpoint
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import SMALL, TEXT, VISION, contents, llama, llava, mixtral, t5
from torch import nn

HALVES = [torch.float16, torch.bfloat16]


def deepseek():
    """Its routers stay float32 in both half precisions, and its experts are cut apart on disk."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    ranks = {"kv_lora_rank": 8, "q_lora_rank": 8, "moe_intermediate_size": 8}
    heads = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    config = hf.DeepseekV3Config(**TEXT, **experts, **ranks, **heads, first_k_dense_replace=1)
    return hf.DeepseekV3ForCausalLM(config)


def gpt_oss():
    config = hf.GptOssConfig(**TEXT, head_dim=8, num_local_experts=2, num_experts_per_tok=1)
    return hf.GptOssForCausalLM(config)


def resnet():
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))


def mamba():
    return hf.MambaForCausalLM(hf.MambaConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1))


def xlnet():
    """No list names the tensors that its constructor makes as float32."""
    return hf.XLNetModel(hf.XLNetConfig(vocab_size=32, d_model=8, n_layer=1, n_head=2, d_inner=8))


def wav2vec():
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SMALL, **convolutions, **positions))


def clip():
    return hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=4))


def blip():
    parts = {"vision_config": VISION, "qformer_config": {**SMALL, "vocab_size": 32}}
    config = hf.Blip2Config(**parts, text_config=t5().config.to_dict(), num_query_tokens=2)
    return hf.Blip2ForConditionalGeneration(config)


class Calibrated(hf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("offsets", torch.zeros(4, dtype=torch.float32))
        self.register_buffer("ratios", torch.arange(4) / 3)
        self.gain = nn.Parameter(torch.ones(4).float())
        self.noise = nn.Parameter(torch.Tensor(4).uniform_() * random.random())


def calibrated():
    return Calibrated(llama().config)


def trained(model):
    """With values that no half precision holds."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor))
    return model


def as_loaded(model, dtype, folder):
    model.save_pretrained(folder / "whole")
    return type(model).from_pretrained(folder / "whole", dtype=dtype)


def assert_same(got, wanted):
    torch.testing.assert_close(dict(got), dict(wanted), rtol=0, atol=0)


def assert_same_folder(got, right, dtype):
    """Where the first parameter stays float32, transformers would have all of it load as that."""
    wanted = contents(right)
    wanted["config.json"]["dtype"] = str(dtype).removeprefix("torch.")
    assert contents(got) == wanted


def read_dcp(folder):
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(t.size, dtype=t.properties.dtype) for name, t in saved.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def in_every_format(run, folder, **options):
    """The tensors of each format that keeps the names in memory."""
    run.export("latest", folder / "one.safetensors", **options)
    run.export("latest", folder / "many", format="safetensors", **options)
    run.export("latest", folder / "state.pt", **options)
    run.export("latest", folder / "dcp", format="dcp", **options)
    return [
        load_file(folder / "one.safetensors"),
        load_file(folder / "many" / "model.safetensors"),
        torch.load(folder / "state.pt"),
        read_dcp(folder / "dcp"),
    ]


ARCHITECTURES = [llama, mixtral, t5, deepseek, gpt_oss, resnet, mamba, xlnet, wav2vec, llava, clip]


@pytest.mark.parametrize("make", [*ARCHITECTURES, blip, calibrated])
def test_a_cast_model_is_what_transformers_would_load_and_save(make, run, tmp_path):
    model = trained(make())
    run.save(1, {"model": model})
    for dtype in (*HALVES, torch.float64):
        as_loaded(model, dtype, tmp_path).save_pretrained(tmp_path / f"right-{dtype}")
        run.export(1, tmp_path / f"got-{dtype}", dtype=dtype)
        assert_same_folder(tmp_path / f"got-{dtype}", tmp_path / f"right-{dtype}", dtype)


def test_what_transformers_holds_in_float32_is_widened_again(run, tmp_path):
    model = trained(deepseek()).bfloat16()
    run.save(1, {"model": model})
    as_loaded(model, torch.float16, tmp_path).save_pretrained(tmp_path / "right")
    run.export(1, tmp_path / "got", dtype="f16")
    assert contents(tmp_path / "got") == contents(tmp_path / "right")


def test_every_format_casts_a_model_within_a_module_as_their_libraries_do(run, tmp_path):
    model, head = trained(deepseek()), nn.BatchNorm1d(2)
    run.save(1, {"net": nn.ModuleDict({"llm": model, "head": trained(head)})}).wait()
    right = nn.ModuleDict({"llm": as_loaded(model, "bfloat16", tmp_path), "head": head.bfloat16()})
    for got in in_every_format(run, tmp_path, dtype="bf16", strip="net."):
        assert_same(got, right.state_dict())


def test_tensors_from_a_base_are_cast_like_the_rest(run, tmp_path):
    model = trained(deepseek())
    run.save(0, {"model": model})
    model.model.requires_grad_(False)
    run.save(1, {"model": chunkpoint.Trainable(model)}, base="run@0")
    right = as_loaded(model, torch.bfloat16, tmp_path)
    for got in in_every_format(run, tmp_path, dtype="bf16", strip="model.", with_base=True):
        assert_same(got, right.state_dict())
    right.save_pretrained(tmp_path / "right")
    run.export(1, tmp_path / "got", dtype="bf16")
    assert contents(tmp_path / "got") == contents(tmp_path / "right")


def test_describing_a_model_disturbs_neither_random_numbers_nor_other_threads(run):
    seen = []

    class Watched(Calibrated):
        def __init__(self, config):
            super().__init__(config)
            other = threading.Thread(target=lambda: seen.append(torch.ones(1).dtype))
            other.start()
            other.join()

    model = Watched(llama().config)
    before = random.getstate(), torch.get_rng_state().tolist()
    run.save(1, {"model": model})
    run.save(2, {"model": model.requires_grad_(False)})
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert seen == [torch.float32] * 2


def test_a_model_that_a_config_cannot_make_keeps_its_buffers(run, tmp_path):
    class Particular(Calibrated):
        def __init__(self, config, _needed):
            super().__init__(config)

    run.save(1, {"model": Particular(llama().config, 1)})
    run.export(1, tmp_path / "out", dtype="bf16")
    got = load_file(tmp_path / "out" / "model.safetensors")
    assert (got["offsets"].dtype, got["lm_head.weight"].dtype) == (torch.float32, torch.bfloat16)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_b_proj"], modules_to_save=["lm_head"]),
    "dora": lambda: peft.LoraConfig(target_modules=["o_proj"], use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[]),
    "vera": lambda: peft.VeraConfig(target_modules=["o_proj"], r=2),
    "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.filterwarnings("ignore:nothing was cast")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_what_peft_would_load_over_a_cast_base(kind, run, tmp_path):
    base = trained(deepseek())
    cast = as_loaded(base, torch.bfloat16, tmp_path)
    model = peft.get_peft_model(base, ADAPTERS[kind]())
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        nn.init.uniform_(parameter)
    model.save_pretrained(tmp_path / "adapter")
    right = peft.PeftModel.from_pretrained(cast, tmp_path / "adapter")
    right.save_pretrained(tmp_path / "right")
    run.save(1, {"model": model})
    run.export(1, tmp_path / "got", dtype="bf16")
    assert_same(*(load_file(tmp_path / f"{n}/adapter_model.safetensors") for n in ("got", "right")))
    for got in in_every_format(run, tmp_path, dtype="bf16", strip="model."):
        assert_same(got, right.state_dict())


def test_an_adapter_that_transformers_holds_is_cast_as_transformers_casts_it(run, tmp_path):
    model = as_loaded(llama(), torch.float32, tmp_path)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    type(model).from_pretrained(tmp_path / "adapter", dtype="bfloat16").save_pretrained(
        tmp_path / "right"
    )
    run.save(1, {"model": model})
    run.export(1, tmp_path / "got", dtype="bf16")
    assert_same(*(load_file(tmp_path / f"{n}/adapter_model.safetensors") for n in ("got", "right")))


@pytest.mark.parametrize("make", [llama, t5, deepseek, gpt_oss, xlnet, llava, blip])
def test_an_imported_model_is_cast_by_its_architecture(make, run, store, tmp_path):
    model = trained(make())
    model.save_pretrained(tmp_path / "source")
    chunkpoint.import_checkpoint(tmp_path / "source", store, "imported", 0)
    for dtype in HALVES:
        as_loaded(model, dtype, tmp_path).save_pretrained(tmp_path / f"right-{dtype}")
        run.export("imported@0", tmp_path / f"got-{dtype}", dtype=dtype)
        assert_same_folder(tmp_path / f"got-{dtype}", tmp_path / f"right-{dtype}", dtype)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "weights.pt"])
def test_imported_weights_that_are_mixed_keep_their_float32(file, store, tmp_path):
    weights = {"w": torch.rand(8).bfloat16(), "bias": torch.rand(2)}
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text('{"model_type": "unheard_of"}')
    (save_file if file.endswith(".safetensors") else torch.save)(weights, source / file)
    chunkpoint.import_checkpoint(source, store, "run", 0)
    with chunkpoint.open(store, "run") as run, pytest.warns(match="left out"):
        exports = in_every_format(run, tmp_path, dtype="f16")
    for got in exports:
        assert_same(got, {**weights, "w": weights["w"].half()})
    config = json.loads((tmp_path / "many" / "config.json").read_text())
    assert config == {"model_type": "unheard_of", "dtype": "float16"}


def assert_refused_in_every_format(run, folder, cause):
    for name, kind in (("a", None), ("a.safetensors", None), ("a.pt", None), ("b", "dcp")):
        with pytest.raises(chunkpoint.InvalidError, match=f"quantized model: .*{cause}"):
            run.export("latest", folder / name, format=kind, dtype="bf16")
        assert not (folder / name).exists()


def test_a_model_whose_config_is_quantized_is_not_cast(run, tmp_path):
    model = llama()
    model.config.quantization_config = hf.FineGrainedFP8Config()
    run.save(1, {"model": model, "ema": torch.ones(2)})
    assert_refused_in_every_format(run, tmp_path, "quantization_config")
    run.export(1, tmp_path / "ema.safetensors", only="ema", dtype="bf16")
    run.export(1, tmp_path / "as_it_is")


@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("weight", torch.float8_e4m3fn, "weight_scale_inv"),
        ("qweight", torch.int32, "scales"),
        ("weight", torch.int8, "SCB"),
    ],
)
def test_codes_with_their_scales_are_not_cast(codes, dtype, scales, run, tmp_path):
    layer = nn.Module()
    layer.register_buffer(codes, torch.ones(2, 2).to(dtype))
    layer.register_buffer(scales, torch.rand(2))
    run.save(1, {"model": nn.Sequential(layer)})
    assert_refused_in_every_format(run, tmp_path, f"with the scales 'model.0.{scales}'")


def test_bitsandbytes_layers_are_not_cast_but_an_adapter_over_them_is(run, tmp_path):
    hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"hidden_size": 64})).save_pretrained(
        tmp_path / "fp"
    )
    packing = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32)
    base = hf.LlamaForCausalLM.from_pretrained(
        tmp_path / "fp", quantization_config=packing, device_map="cpu"
    )
    run.save(1, {"model": base.model.layers[0].mlp})
    assert_refused_in_every_format(run, tmp_path, "")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    run.save(2, {"model": peft.get_peft_model(base, config)})
    run.export(2, tmp_path / "adapter", dtype="f16")
    got = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert got["base_model.model.lm_head.weight"].dtype == torch.float16


def test_a_scale_beside_other_integers_is_cast(run, tmp_path):
    integers = {"rng": torch.get_rng_state(), "ids": torch.ones(2, 2, dtype=torch.int32)}
    run.save(1, {**integers, "loss_scale": torch.ones(1)})
    for got in in_every_format(run, tmp_path, dtype="f16"):
        assert_same(got, {**integers, "loss_scale": torch.ones(1).half()})


def test_every_format_rounds_a_float64_once(run, tmp_path):
    run.save(1, {"x": torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)})
    for got in in_every_format(run, tmp_path, dtype="bfloat16"):
        assert got["x"].item() == 1 + 2**-7


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"only": "w."}, {"w", "w.a"}),
        ({"only": "w"}, {"w", "w.a", "wide"}),
        ({"only": "w.", "strip": "w."}, {"w", "a"}),
        ({"strip": "wide.x."}, {"w", "w.a", "wide", "x"}),
    ],
)
@pytest.mark.filterwarnings("ignore:nothing was stripped")
def test_every_format_selects_and_strips_the_same_names(options, names, run, tmp_path):
    run.save(1, {name: torch.ones(1) for name in ("w", "w.a", "wide", "x")})
    assert [set(got) for got in in_every_format(run, tmp_path, **options)] == [names] * 4


def test_python_and_the_command_take_the_same_sizes_and_dtypes(run, store, command, tmp_path):
    run.save(1, {"a": torch.ones(300), "b": torch.ones(300)}).wait()
    command("export", store, "run", tmp_path / "c", "--max-shard-size=0.5 kib", "--dtype=FP16")
    run.export(1, tmp_path / "python", max_shard_size="0.5 kib", dtype="FP16")
    assert contents(tmp_path / "python") == contents(tmp_path / "c")
    assert len(contents(tmp_path / "c")) == 3
    run.export(1, tmp_path / "huge", max_shard_size="1PiB")
    for size in ("4G", "4Gi", "1.5"):
        with pytest.raises(
            chunkpoint.InvalidError, match=f"max_shard_size: '{size}' is not a size"
        ):
            run.export(1, tmp_path / "none", max_shard_size=size)
    with pytest.raises(chunkpoint.InvalidError, match=r"dtype: 'torch\.int8' is not f16"):
        run.export(1, tmp_path / "none", dtype=torch.int8)


def test_a_pruned_adapter_gets_advice_and_goes_on_training(run, tmp_path):
    config = peft.AdaLoraConfig(target_modules=["0"], init_r=6, target_r=2, total_step=6, tfinal=3)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(6, 6)), config)
    for step in range(1, 6):
        model(torch.rand(3, 6)).sum().backward()
        model.base_model.update_and_allocate(step)
        pattern = model.peft_config["default"].rank_pattern
        run.save(step, {"model": model})
        assert model.peft_config["default"].rank_pattern is pattern
    with pytest.raises(chunkpoint.Error, match=r"PEFT computes .* call save_pretrained"):
        run.export(5, tmp_path / "out")
