"""The routes of the HTTP application, which is the same under uvicorn and Ray Serve."""

import hmac
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

import ait_diffusion
from ait_diffusion.handlers import metrics, protocol
from ait_diffusion.handlers.http import openai_images
from ait_diffusion.handlers.http.bodies import BodyReader
from ait_diffusion.handlers.http.middleware import AccessLog, SecurityHeaders
from ait_diffusion.handlers.http.responses import Generation, as_response
from ait_diffusion.handlers.protocol import HttpRequest
from ait_diffusion.handlers.service.model import Model
from ait_diffusion.runtime.errors import AitDiffusionError, RequestError

STATIC = Path(__file__).parent / "static"
PROMETHEUS_TEXT = "text/plain; version=0.0.4"

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(
    models: Mapping[str, Model],
    recorder: Callable[[str], metrics.Record],
    *,
    key: str | None,
    cors_origins: Sequence[str] = (),
    scrape: Callable[[], bytes] | None = None,
) -> FastAPI:
    """`recorder` takes a model's name. `scrape` gives /metrics, unless the server has a port for that."""

    async def authorize(http: Request, offered: Bearer) -> None:
        if key and not (offered and hmac.compare_digest(offered.credentials.encode(), key.encode())):
            message = "send the API key as 'Authorization: Bearer KEY'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        # Without a key, any page that is open in a browser on this machine could post a prompt.
        is_foreign = http.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if not key and is_foreign and not {"*", http.headers.get("origin")} & set(cors_origins):
            raise HTTPException(403, "this server answers other sites' pages only with --cors-origin")

    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title="ait-diffusion", version=ait_diffusion.__version__, docs_url=None, redoc_url=None)
    app.include_router(_public_routes(models))
    app.include_router(_model_routes(models, scrape), dependencies=[Depends(authorize)])
    app.mount("/static", StaticFiles(directory=STATIC, check_dir=False))

    @app.exception_handler(AitDiffusionError)
    async def refuse(http: Request, error: AitDiffusionError) -> Response:
        metrics.record_error(recorder(http.path_params.get("name", "")), error)
        return as_response(protocol.failure(error))

    @app.exception_handler(HTTPException)
    async def explain(_: Request, error: HTTPException) -> Response:
        return JSONResponse(protocol.describe(RequestError(error.detail)), error.status_code, error.headers)

    app.add_middleware(
        CORSMiddleware,
        allow_origins=cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["X-Seed", "X-Flagged", "X-Warnings"],
    )
    app.add_middleware(SecurityHeaders)
    app.add_middleware(AccessLog)
    return app


def _public_routes(models: Mapping[str, Model]) -> APIRouter:
    routes = APIRouter()

    @routes.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(STATIC / "index.html")

    @routes.get("/ping", include_in_schema=False)  # TorchServe's name for it
    @routes.get("/health")
    def health() -> Response:
        """200 while every model has a worker that can draw, else 503."""
        is_ready = all(model.is_ready() for model in models.values())
        return JSONResponse({"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 503)

    @routes.get("/live")
    async def live() -> dict[str, str]:
        """200 for as long as the server answers, even while its workers load."""
        return {"status": "Alive"}

    return routes


def _model_routes(models: Mapping[str, Model], scrape: Callable[[], bytes] | None) -> APIRouter:
    routes, bodies = APIRouter(), BodyReader()

    def find(name: object) -> Model:
        if not isinstance(name, str) or name not in models:
            raise HTTPException(404, f"there is no such model; this server has {', '.join(models)}")
        return models[name]

    @routes.post("/predictions/{name}", openapi_extra=_takes(HttpRequest.model_json_schema(), protocol.JSON))
    async def predict(name: str, http: Request) -> Response:
        """One image as its file, several as JSON, or a stream of JSON lines."""
        model = find(name)
        if http.url.query:
            raise RequestError("options in the URL are not read", fix=protocol.HOW_TO_SEND)
        request = HttpRequest.parse(await bodies.fields(http))
        return Generation(model, request, partial(protocol.reply, request))

    @routes.get("/models")
    def describe_models() -> dict[str, Any]:
        """The options that each loaded model supports."""
        described = {name: model.describe() for name, model in models.items()}
        return {"models": [{"name": name, **options} for name, options in described.items() if options]}

    def openai_generation(fields: dict[str, Any]) -> Response:
        name = fields.get("model")  # Clients insist on one of their own, which a single model answers to.
        model = find(name if name and len(models) > 1 else next(iter(models)))
        request = openai_images.read(fields)
        return Generation(model, request, partial(openai_images.reply, request))

    @routes.post("/v1/images/generations", openapi_extra=_takes(openai_images.schema(), protocol.JSON))
    async def generate_images(http: Request) -> Response:
        """As in OpenAI's API, with this server's options as extra fields."""
        return openai_generation(await bodies.fields(http))

    @routes.post("/v1/images/edits", openapi_extra=_takes(openai_images.schema("image", "mask"), bodies.FORM))
    async def edit_image(http: Request) -> Response:
        """As in OpenAI's API: image to image or, with a mask, inpainting."""
        async with bodies.form(http) as parts:
            return openai_generation(await openai_images.edit_fields(parts))

    @routes.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """As in OpenAI's API."""
        return {"object": "list", "data": [openai_images.model_entry(name) for name in models]}

    @routes.get("/v1/models/{name}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        """As in OpenAI's API."""
        find(name)
        return openai_images.model_entry(name)

    if scrape:

        @routes.get("/metrics")
        def prometheus_metrics() -> Response:
            return Response(scrape(), media_type=PROMETHEUS_TEXT)

    return routes


def _takes(schema: dict[str, Any], media_type: str) -> dict[str, Any]:
    """The routes read their own bodies, to limit memory and to refuse in the same words as every server."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
