import pytest

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from gatedffn.loader.locations import is_synthetic
from support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "lr=0.1", "llama", num_hidden_layers=12)


def names(*sources, **options):
    return [module.name for module in find_modules([str(each) for each in sources], **options)]


def test_no_sources_give_no_modules():
    assert names() == []


def test_modules_come_in_the_order_of_their_sources_and_then_of_their_layers(llama):
    layers = [f"z.model.layers.{layer}.mlp" for layer in range(12)]
    assert names(f"z={llama}", "random:relu:4x8") == [*layers, "random.relu.4x8"]


def test_only_matches_whole_names_with_their_alias(llama):
    chosen = names(f"a={llama}", f"b={llama}", only=["b.*.1?.mlp", "a.model.layers.[12].mlp", "b.*.10.mlp"])
    assert chosen == ["a.model.layers.1.mlp", "a.model.layers.2.mlp", "b.model.layers.10.mlp", "b.model.layers.11.mlp"]


def test_each_glob_must_match_something(llama):
    with pytest.raises(SetupError, match=r"--only 'layers\.3' matches no module; .* such as model\.layers\.0\.mlp"):
        names(llama, only=["*.1.mlp", "layers.3"])


@pytest.mark.parametrize(
    ("only", "ids"),
    [
        (["*.experts"], range(12)),
        (["*"], range(12)),
        (["*.1?", "*.experts.2"], [2, 10, 11]),
        (["a.*.3", "*s"], range(12)),
    ],
)
def test_only_matches_a_mixture_or_its_experts(only, ids):
    (mixture,) = find_modules(["a=random:swiglu:4x8x12"], only=only)
    assert mixture.shapes.spec.expert_ids == tuple(ids)


def test_an_expert_that_the_layer_lacks_matches_nothing():
    with pytest.raises(SetupError, match=r"--only '\*\.experts\.12' matches no module"):
        names("random:swiglu:4x8x12", only=["*.experts.11", "*.experts.12"])


def test_two_modules_cannot_share_a_name(llama):
    with pytest.raises(SetupError, match=r"two modules are named model\.layers\.0\.mlp, .* ALIAS=SOURCE"):
        names(llama, llama / "model.safetensors")


def test_a_path_may_be_relative_start_with_a_tilde_or_hold_an_equals_sign(llama, monkeypatch):
    monkeypatch.chdir(llama.parent)
    monkeypatch.setenv("HOME", str(llama.parent))
    assert names("lr=0.1/", "a=~/lr=0.1", only=["*.0.mlp"]) == ["model.layers.0.mlp", "a.model.layers.0.mlp"]


def test_the_activation_flag_cannot_override_a_config(llama):
    assert len(names(llama, activation="swiglu")) == 12
    with pytest.raises(SetupError, match=r"--activation is gelu, but .* says that it is swiglu"):
        names(llama, activation="gelu")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{folder}/modle.safetensors", r"no such file or folder .* did you mean model\.safetensors"),
        ("{folder}/config.json", "holds no weights; give its folder"),
        ("./nowhere", "no such file or folder as './nowhere'"),
        ("nowhere.safetensors", "no such file or folder as"),
        ("nowhere/model.safetensors", "no such file or folder as"),
        ("a=/" + "x" * 5000, "no such file or folder as"),
        ("a=", "a SOURCE is empty"),
        ("https://models.example/google/flan-t5-small", "is a URL; give a model's id"),
    ],
)
def test_a_mistyped_source_is_explained(llama, source, message):
    with pytest.raises(SetupError, match=message):
        names(source.format(folder=llama))


def test_only_random_sources_are_synthetic():
    assert all(map(is_synthetic, ["random:swiglu:4x8", "big=random:swiglu:4x8"]))
    assert not any(map(is_synthetic, ["random", "./random:swiglu:4x8", "random=model", "a=b=random:swiglu:4x8"]))


def test_a_synthetic_source_never_reads_a_folder_of_that_name(llama, tmp_path, monkeypatch):
    """It may be served without a key."""
    monkeypatch.chdir(tmp_path)
    for source in ("random:relu:4x8", "a=random:relu:4x8"):
        (tmp_path / source).symlink_to(llama)
    assert names("random:relu:4x8", "a=random:relu:4x8") == ["random.relu.4x8", "a.random.relu.4x8"]
