"""An HTTP worker: the FastAPI app. It imports neither torch nor numba."""
