"""Health, the two probes, and metrics. They need no key, so they name no module."""

from collections import Counter

from fastapi import Request
from fastapi.responses import PlainTextResponse

from gatedffn import __version__
from gatedffn.errors import UnavailableError
from gatedffn.server.openapi import error_responses
from gatedffn.server.prometheus import Scrape
from gatedffn.server.routing import ThisWorker, new_router
from gatedffn.server.schemas import Health, Limits, Probe

router = new_router("Health", public=True)

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
UNAVAILABLE = error_responses(UnavailableError)


@router.get("/health", summary="Say whether and how the server serves", responses=UNAVAILABLE)
async def health(worker: ThisWorker) -> Health:
    worker.check_ready()
    status, modules = worker.status, worker.catalog.modules.values()
    fallbacks = Counter(module.fallback for module in modules if module.fallback)
    warnings = [*status.warnings, *(f"{count} modules have fallen back: {cause}" for cause, count in fallbacks.items())]
    if status.damaged_files:
        warnings.append(f"{status.damaged_files} of the store's files cannot be served; the log names them")
    return Health(
        device=",".join(status.devices),
        devices=list(status.devices),
        backend=status.backend,
        workers=status.workers,
        modules=len(modules),
        version=__version__,
        limits=Limits.model_validate(worker.settings, from_attributes=True),
        warnings=warnings,
    )


@router.get("/health/live", summary="Liveness probe", responses=UNAVAILABLE)
async def live(worker: ThisWorker) -> Probe:
    """Fails only when a device has, and a new process is the cure."""
    if worker.status.failure:
        raise UnavailableError(worker.status.failure)
    return Probe()


@router.get("/health/ready", summary="Readiness probe", responses=UNAVAILABLE)
async def ready(worker: ThisWorker) -> Probe:
    """Passes from the end of loading and warm-up to the start of the drain."""
    worker.check_ready()
    return Probe()


@router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
async def metrics(worker: ThisWorker, request: Request) -> PlainTextResponse:
    return PlainTextResponse(Scrape(worker, request.app.route_table.labels).render(), media_type=PROMETHEUS_TEXT)
