import pytest
from transformers import AutoTokenizer

from gatedffn.client import Client
from gatedffn.remote import from_pretrained, offload
from support.checkpoints import load_model
from support.server import serving

NEW_TOKENS = 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_published_model_writes_the_same_tokens_at_one_request_for_each_layer(name):
    prompt = AutoTokenizer.from_pretrained(name)("The three primary colours are", return_tensors="pt")

    def generate(model):
        return model.generate(**prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)

    local = load_model(name)
    expected = generate(local)
    with serving(name) as server, Client(server.url) as client:
        for model in (offload(local, client), from_pretrained(name, client, dtype="float32")):
            requests = server.metric("requests_total", route="/ffn")
            assert generate(model).equal(expected)
            made = server.metric("requests_total", route="/ffn") - requests
            assert made == NEW_TOKENS * model.config.num_hidden_layers
