import copy
import threading
import weakref

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModelForCausalLM, Mxfp4Config

from gatedffn.client import Client
from gatedffn.errors import WrongWeightsError
from gatedffn.remote import OffloadError, RemoteExperts, from_pretrained, offload
from gatedffn.remote.placement import Share
from support.checkpoints import edit_config, load_model, tiny_model, write_checkpoint
from support.maths import assert_rows_close, random_rows
from support.mock import mocking
from support.offloading import REFUSED, REPLACEABLE, TOKENS, offloaded, output

DIFFERS = "their weights or activations differ"


def assert_refused(model, client, message, **options):
    with pytest.raises(OffloadError, match=message):
        offload(model, client, **options)
    assert not offloaded(model)


@pytest.mark.parametrize("alias", [*REPLACEABLE, "fine.tuned"])
def test_a_model_finds_its_own_ffns_among_those_of_others_and_makes_one_request_for_each(
    client, server, folders, alias
):
    model = load_model(folders / alias)
    before = output(model)
    names = offloaded(offload(model, client)).values()
    assert sorted(names) == sorted(each["name"] for each in client.modules() if each["name"].startswith(f"{alias}."))
    requests = server.metric("requests_total", route="/ffn")
    assert_rows_close(output(model), before.double(), 1e-4)
    assert server.metric("requests_total", route="/ffn") - requests == len(names)


def test_the_local_weights_are_freed(client, folders):
    model = load_model(folders / "qwen2_moe")
    weights = [weakref.ref(each) for name, each in model.named_parameters() if "_proj" in name and ".mlp." in name]
    offload(model, client)
    assert [each() for each in weights] == [None] * 10


def test_names_may_differ_by_the_base_models_prefix(client, folders):
    base = load_model(folders / "gpt2").transformer
    assert offloaded(offload(base, client))["h.1.mlp"] == "gpt2.transformer.h.1.mlp"
    headed = tiny_model("gpt_neox")
    headed.gpt_neox = load_model(folders / "headless")
    assert offloaded(offload(headed, client))["gpt_neox.layers.1.mlp"] == "headless.layers.1.mlp"


def test_ffns_that_one_server_lacks_stay_local_until_another_takes_them(client, int8_client, folders, caplog):
    model = load_model(folders / "part")
    before = output(model)
    assert_refused(model, [client], r"no server holds model\.layers\.1\.mlp;.*partial=True")
    assert list(offloaded(offload(model, client))) == ["model.layers.0.mlp", "model.layers.2.mlp"]
    assert "No server holds model.layers.1.mlp" in caplog.text
    assert_rows_close(output(model), before.double(), 1e-4)
    names = list(offloaded(offload(model, int8_client)).values())
    assert names == ["part.model.layers.0.mlp", "model.layers.1.mlp", "part.model.layers.2.mlp"]
    assert_rows_close(output(model), before.double(), 0.05)
    with pytest.raises(OffloadError, match="offloaded already"):
        offload(model, client)


def test_a_layers_experts_may_be_divided_among_servers_and_overlap(client, int8_client, folders):
    model = load_model(folders / "split")
    assert_refused(model, client, r"no server holds experts 3 of model\.layers\.0\.mlp\.experts")
    x, ids, weights = random_rows(4, 16), torch.tensor([[0, 2], [3, 1], [2, 3], [3, 3]]), random_rows(4, 2).abs()
    with torch.no_grad():
        before = model.model.layers[1].mlp.experts(x, ids, weights).double()
        experts = offload(model, [int8_client, client]).model.layers[1].mlp.experts
        assert_rows_close(experts(x, ids, weights), before, 0.03)
        assert_rows_close(experts(x[:1], ids[:1], weights[:1]), before[:1])  # none of these is in int8


def test_the_calls_for_one_layer_go_out_together():
    both = threading.Barrier(2)

    def respond(request):
        both.wait(5)
        request.answer(200, save({"y": torch.ones(1, 4)}))

    with mocking(respond) as url, Client(url, retries=0) as first, Client(url, retries=0) as second:
        experts = RemoteExperts([Share(first, "experts", "digest", (0,)), Share(second, "experts", "digest", (1,))])
        assert experts(torch.ones(1, 4), torch.tensor([[0, 1]]), torch.ones(1, 2)).tolist() == [[2] * 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("alias", ["gpt2", "granitemoe"])
def test_a_model_loaded_in_another_dtype_keeps_it(client, folders, alias, dtype):
    model = load_model(folders / alias, dtype)
    model.set_experts_implementation("eager")
    assert len(offloaded(offload(model, client))) == 2
    assert output(model).dtype == dtype


def test_rounded_weights_are_recognised_only_through_their_checkpoint(client, folders):
    model = tiny_model("llama").bfloat16()
    assert_refused(model, client, DIFFERS)
    assert len(offloaded(offload(model, client, checkpoint=folders / "llama"))) == 2


def test_a_model_that_transformers_dequantised_runs_on_the_quantised_weights(client, folders):
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(folders / "mxfp4", **options).float()
    assert_rows_close(output(offload(model, client)), output(load_model(folders / "exact-mxfp4")).double(), 1e-4)
    assert len(offloaded(model)) == 2


def test_a_t5_in_float16_still_has_float32_outputs_that_do_not_overflow(client, folders):
    model = load_model(folders / "loud", torch.float16)
    layer, x = model.encoder.block[0].layer[1], torch.ones(1, 16, dtype=torch.float16)
    with torch.no_grad():
        before = layer.DenseReluDense(x)
        assert before.abs().max() > torch.finfo(torch.float16).max
        offload(model, client)
        assert_rows_close(layer.DenseReluDense(x), before.double(), 4e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_weight_that_is_1_percent_off_is_refused_even_by_a_server_that_quantises(int8_client, folders, dtype):
    model = load_model(folders / "part", dtype)
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] *= 1.01
    assert_refused(model, int8_client, rf"layers\.1\.mlp is not model\.layers\.1\.mlp of http.*{DIFFERS}")


def test_one_expert_that_differs_is_refused(client, folders):
    model = load_model(folders / "mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[3] *= 1.01
    assert_refused(model, client, DIFFERS)


def test_the_other_gelu_is_noticed_in_the_config_or_in_the_code(client, folders, tmp_path):
    edit_config(write_checkpoint(tmp_path, "gpt2", d_ff=32), activation_function="gelu")
    assert_refused(load_model(tmp_path), client, DIFFERS)
    model = load_model(folders / "gpt2")
    model.transformer.h[1].mlp.act = torch.nn.GELU()
    assert_refused(model, client, r"h\.1\.mlp does not compute the gelu_tanh FFN")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "reweigh",
    [lambda ids, weights: weights * (ids != 3), lambda ids, weights: weights / weights.sum(1, keepdim=True)],
    ids=["an expert switched off", "renormalised"],
)
def test_code_that_changes_the_routing_inside_the_experts_is_refused(client, folders, reweigh, dtype):
    model = load_model(folders / "mixtral", dtype)
    experts = model.model.layers[1].mlp.experts
    experts.forward = lambda x, ids, weights, forward=experts.forward: forward(x, ids, reweigh(ids, weights))
    assert_refused(model, client, r"layers\.1\.mlp\.experts does not compute")


def test_outputs_that_underflow_float16_are_not_taken_for_patched_code(client):
    model = tiny_model("llama", d_ff=13, num_hidden_layers=1).half()
    mlp = model.model.layers[0].mlp
    for parameter in mlp.parameters():
        parameter.data /= 100
    client.put_module("small.model.layers.0.mlp", mlp.state_dict(), "swiglu")
    assert offloaded(offload(model, client))


@pytest.mark.parametrize(("model_type", "kind"), REFUSED.items())
def test_ffns_that_are_not_submodules_of_their_own_are_refused(client, folders, model_type, kind):
    assert_refused(load_model(folders / model_type), client, f"is a {kind}, .* submodules of their own")


def test_a_model_that_no_server_holds_is_refused(client):
    assert_refused(tiny_model("llama", d_ff=7), client, r"no server holds model\.layers\.0\.mlp")
    assert_refused(torch.nn.TransformerEncoderLayer(16, 2), client, "not a transformers model")


def test_an_adapter_on_an_ffn_is_refused_before_or_after_but_one_on_attention_works(client, folders):
    def adapted(model, *layers):
        return get_peft_model(model, LoraConfig(target_modules=list(layers), init_lora_weights=False))

    model = adapted(load_model(folders / "llama"), "up_proj")
    with model.disable_adapter():
        assert_refused(model, client, "adapter")
    with pytest.raises(ValueError, match="OnServer"):
        adapted(offload(load_model(folders / "llama"), client), "q_proj", "up_proj")
    model = adapted(load_model(folders / "llama"), "q_proj")
    before = output(model)
    assert len(offloaded(offload(model, client))) == 2
    assert_rows_close(output(model), before.double(), 1e-4)


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_an_adapter_on_stacked_experts_is_refused_before_or_after(client, folders, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    adapted = get_peft_model(load_model(folders / "mixtral"), config)
    adapted.save_pretrained(tmp_path)
    assert_refused(adapted, client, "adapter")
    for load in (PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)):
        with pytest.raises(OffloadError, match="on a server"):
            load(from_pretrained(folders / "mixtral", client), str(tmp_path))


def test_a_hook_on_an_ffn_still_fires_and_one_inside_it_is_refused(client, folders):
    model, calls = load_model(folders / "llama"), []
    mlp = model.model.layers[0].mlp
    with mlp.act_fn.register_forward_hook(lambda *_: None):
        assert_refused(model, client, r"mlp\.act_fn has a hook")
    plain = output(model)
    mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    with mlp.register_forward_hook(lambda module, args, kwargs, y: 2 * y, with_kwargs=True):
        steered = output(model)
        assert_rows_close(output(offload(model, client)), steered.double(), 1e-4)
    assert_rows_close(output(model), plain.double(), 1e-4)
    assert len(calls) == 3
    with pytest.raises(OffloadError, match="runs on the server"):
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)


def test_other_weights_under_the_same_name_raise_and_the_same_ones_go_unnoticed(client):
    model = tiny_model("llama", d_ff=11, num_hidden_layers=1)
    name, own, before = "stored.model.layers.0.mlp", model.model.layers[0].mlp.state_dict(), output(model)
    client.put_module(name, own, "swiglu")
    offload(model, client)
    client.put_module(name, {key: 1.001 * each for key, each in own.items()}, "swiglu")
    with pytest.raises(WrongWeightsError):
        output(model)
    client.put_module(name, own, "swiglu")
    assert_rows_close(output(model), before.double(), 1e-4)


def test_ffn_weights_can_be_neither_saved_nor_loaded(client, folders, tmp_path):
    model = load_model(folders / "llama")
    state = model.state_dict()
    offload(model, client)
    for each in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(OffloadError, match="would lack their weights"):
            each.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(OffloadError, match="cannot be loaded"):
        model.load_state_dict(state, strict=False)


@pytest.mark.parametrize("alias", ["llama", "mixtral"])
def test_a_device_map_autocast_and_deepcopy_work(client, folders, alias, tmp_path):
    expected = output(load_model(folders / alias)).double()
    device_map = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "lm_head"), "cpu")
    device_map |= {"model.layers.1": "disk", "model.rotary_emb": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(folders / alias, device_map=device_map, offload_folder=tmp_path)
    with torch.autocast("cpu"):
        assert len(offloaded(offload(model, client))) == 2
        errors = (output(model) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.median() < 0.05  # in bfloat16, a router may choose otherwise for a few rows
    assert_rows_close(output(model), expected, 1e-4)
    assert_rows_close(output(copy.deepcopy(offload(load_model(folders / alias), client))), expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_compiling_is_right_and_tracing_raises(client, folders):
    model = load_model(folders / "llama")
    local, xs = model.model.layers[0].mlp, [random_rows(3, 16, seed=seed) for seed in (1, 2)]
    remote = offload(model, client).model.layers[0].mlp
    compiled = torch.compile(lambda x: remote(2 * x) + 1, backend="eager")
    with torch.no_grad():
        for x in xs:
            assert_rows_close(compiled(x), local(2 * x).double() + 1)
    for trace in (torch.jit.trace, torch.export.export, lambda module, args: make_fx(module)(*args)):
        with pytest.raises(OffloadError, match="cannot be traced"):
            trace(remote, (xs[0],))


@pytest.mark.parametrize("alias", ["gpt2", "mixtral"])
def test_a_backward_pass_raises(client, folders, alias):
    model = offload(load_model(folders / alias).train(), client)
    loss = model(TOKENS, labels=TOKENS).loss
    with pytest.raises(RuntimeError, match="an offloaded FFN, is for inference and has no backward pass"):
        loss.backward()
