"""The FFN blocks of a transformers checkpoint, in a folder or on the Hugging Face hub."""
