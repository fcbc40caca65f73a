"""Health, the two probes, and metrics. They need no key, so they name no module."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from gatedffn import __version__
from gatedffn.errors import UnavailableError
from gatedffn.server.openapi import AnyService, refusals
from gatedffn.server.schemas import Health, Probe

router = APIRouter(tags=["Health"])

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


@router.get("/health", summary="Say whether and how the server serves", responses=refusals(UnavailableError))
async def health(service: AnyService) -> Health:
    service.check_ready()
    fallbacks = service.fallbacks()
    warnings = [f"{fallbacks.count(cause)} modules have fallen back: {cause}" for cause in dict.fromkeys(fallbacks)]
    if damaged := service.damaged_files():
        warnings.append(f"{damaged} of the store's files cannot be served; the log names them")
    engine = service.engine
    return Health(
        device=str(engine.device),
        backend=engine.backend,
        modules=len(service.registry),
        version=__version__,
        warnings=warnings,
    )


@router.get("/health/live", summary="Liveness probe", responses=refusals(UnavailableError))
async def live(service: AnyService) -> Probe:
    """Fails only when the device has, and a new process is the cure."""
    if service.engine.failure:
        raise UnavailableError(service.engine.failure)
    return Probe()


@router.get("/health/ready", summary="Readiness probe", responses=refusals(UnavailableError))
async def ready(service: AnyService) -> Probe:
    """Passes from the end of loading and warm-up to the start of the drain."""
    service.check_ready()
    return Probe()


@router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
async def metrics(service: AnyService) -> PlainTextResponse:
    return PlainTextResponse(service.metrics.render(), media_type=PROMETHEUS_TEXT)
