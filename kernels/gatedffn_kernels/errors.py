"""What the kernels raise when the caller has made a mistake."""


class InputError(ValueError):
    """Tensors or options that do not fit together. The message names the field, what came and what is wanted."""


class UnknownNameError(InputError):
    """No activation has this name."""
