import pytest

from gatedffn.errors import InvalidError
from gatedffn.loader.metadata import MODULE_KEYS, check_keys

KNOWN = (*MODULE_KEYS, "module", "dtype", "hidden")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("beta", ["Beta", "BETA", " beta", "betta", "bta", "beat", "bata", "betaa"]),
        ("alpha", ["Alpha", "alpah", "aplha", "alfa", "negative_slope"]),
        ("up_offset", ["up-offset", "upoffset", "up offset", "Up_Ofset"]),
        ("activation", ["Activation", "activaton"]),
        ("limit", ["Limit", "limt"]),
        ("module", ["modul", "moduel"]),
    ],
)
def test_a_key_that_is_wrongly_cased_or_misspelt_is_refused(name, keys):
    for key in keys:
        with pytest.raises(InvalidError, match=f"has '{key}', which is not an option; did you mean {name}"):
            check_keys({"format": "pt", key: "5"}, KNOWN)


def test_the_keys_of_other_programs_are_ignored():
    notes = "format author best bert meta eta zeta betas beta1 beta_2 lora_alpha model type hidden_size version é"
    check_keys(dict.fromkeys([*notes.split(), "", *KNOWN[::2]], "1"), KNOWN)
    check_keys(dict.fromkeys(notes.split(), "1"), KNOWN)


def test_a_similar_key_beside_the_right_one_is_ignored():
    check_keys({"activation": "silu", "Activation": "SiLU, as in the paper"}, KNOWN)


@pytest.mark.parametrize("key", ["swiglu_limit", "SwiGLU-Alpha", "activation_sparsity_pattern", "mlp_multipliers"])
def test_another_runtimes_clamp_is_not_ignored(key):
    with pytest.raises(InvalidError, match=f"sets '{key}'.* limit, clamp, up_offset"):
        check_keys({key: "7"}, KNOWN)
