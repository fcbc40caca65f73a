"""The types of model that have no row of their own: other names, wrappers of a language model, and those refused."""

ALIASES = {"gpt-sw3": "gpt2", "kimi_k2": "deepseek_v3"}

# Models that wrap a language model of any type, and its type where its section of the config does not say.
OPEN_WRAPPERS = {
    "aya_vision": "cohere2",
    "cohere2_vision": "cohere2",
    "fuyu": "persimmon",
    "gemma4_assistant": "gemma4_text",
    "gemma4_unified_assistant": "gemma4_unified_text",
    "glm46v": "glm4v_text",
    "got_ocr2": "qwen2",
    "idefics3": "llama",
    "internvl": "qwen2",
    "kimi_k25": "deepseek_v3",
    "lfm2_vl": "lfm2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "moss_transcribe_diarize": "qwen3",
    "paligemma": "gemma",
    "smolvlm": "llama",
}
# Those, and the models that wrap one type of language model, whatever that section says.
MULTIMODAL = OPEN_WRAPPERS | {
    "aria": "aria_text",
    "cohere_compass": "cohere_compass_text",
    "dots3_note": "dots3_note_text",
    "emu3": "emu3_text_model",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm4v": "glm4v_text",
    "glm4v_moe": "glm4v_moe_text",
    "glm5_next": "glm5_next_text",
    "llama4": "llama4_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mllama": "mllama_text_model",
    "musicgen": "musicgen_decoder",
    "musicgen_melody": "musicgen_melody_decoder",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
}

XIELU = "uses the xIELU activation, with learned parameters"
SPARSE_GATE = "zeroes most of each FFN's gate"
SOFT_CAP = "caps the gate and up of each expert with a tanh"

REFUSED = {
    "apertus": XIELU,
    "apertus1p5_text": XIELU,
    "bitnet": "has a norm inside each FFN",
    "blt": "is four transformers of different widths, each with a config of its own",
    "dbrx": "keeps all of a layer's experts in one flat matrix for each projection",
    "dory": "has learned scales and a norm inside each FFN",
    "ergo": "has a norm after each expert, before the experts are summed",
    "falcon_h1": "scales the gate and the output of each FFN",
    "gemma3n": SPARSE_GATE,
    "gemma3n_text": SPARSE_GATE,
    "inkling2_loop_text": SOFT_CAP,
    "inkling2_text": SOFT_CAP,
    "inkling_text": "scales the output of each dense FFN, and weights its shared experts inside",
    "jetmoe": "adds one bias to the sum of a layer's experts",
    "rwkv": "mixes each token with the one before it inside the FFN",
    "zamba": "ties one FFN across its layers",
    "zamba2": "ties its FFNs across layers, and adds an adapter to them in each",
}

WITHOUT_FFN = ("falcon_mamba", "mamba", "mamba2")
