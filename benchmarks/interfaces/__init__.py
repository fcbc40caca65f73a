"""The routes other than plain `/ffn`, start-up and memory, on shapes that nothing is tuned to."""

LAYER = "704x1984"
FEW_ROWS, MANY_ROWS = 3, 200
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
