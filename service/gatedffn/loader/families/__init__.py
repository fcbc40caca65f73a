"""Where each type of model keeps its FFN blocks, and what they compute.

`model_type` decides. Tensor names cannot: several models use Llama's names for other maths, and GPT-2's names go with
either orientation of the weights. Each row restates transformers' modelling code, and the tests compare the two.
"""

from gatedffn.loader.families.others import ALIASES, MULTIMODAL, OPEN_WRAPPERS, REFUSED, WITHOUT_FFN
from gatedffn.loader.families.table import FAMILIES

__all__ = ["ALIASES", "FAMILIES", "MULTIMODAL", "OPEN_WRAPPERS", "REFUSED", "WITHOUT_FFN"]
