"""The Open Inference Protocol under `/v2`."""

from fastapi import APIRouter

router = APIRouter(tags=["Open Inference Protocol"])
