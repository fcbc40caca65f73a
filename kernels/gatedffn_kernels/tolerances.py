"""The accuracy that is promised: the most that a row's ‖y − exact‖₂ / ‖exact‖₂ may be, by the dtype of the rows."""

ON_CPU = {"float64": 1e-12, "float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}
ON_GPU = {**ON_CPU, "float32": 1e-4}  # tensor cores take float32 in 16-bit pieces


def tolerance(dtype: object, device: object) -> float:
    """Takes torch's or NumPy's dtype or its name, and the device that computed or its name."""
    return (ON_CPU if str(device).startswith("cpu") else ON_GPU)[str(dtype).removeprefix("torch.")]
