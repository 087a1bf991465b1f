"""The OpenAPI document, including the request bodies that FastAPI cannot infer from handlers."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from opserve_core.ops import OPS, Op
from opserve_core.protocol.framing import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE
from opserve_core.protocol.op_info import describe_op
from opserve_service.api.static_document import StaticDocument
from opserve_service.http.routing import Route


class OpenApiApp(FastAPI):
    """A FastAPI application of `routes`, whose document also has one path for each op."""

    def __init__(self, routes: Iterable[Route], **fastapi_options: Any) -> None:
        super().__init__(openapi_url=None, **fastapi_options)
        self.document = StaticDocument(self.openapi)
        self.add_api_route(
            "/openapi.json",
            self.document.make_response,
            methods=["GET", "HEAD"],
            include_in_schema=False,
        )
        self._body_schemas: dict[str, Any] = {}
        for route in routes:
            model = route.request_model
            self.add_api_route(
                route.path,
                route.handler,
                methods=[route.method],
                openapi_extra={"requestBody": self._document_body(model)} if model else None,
                **route.fastapi_options,
            )

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema:
            return self.openapi_schema
        document = super().openapi()
        document["components"]["schemas"].update(self._body_schemas)
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        generic_operation = document["paths"]["/v1/ops/{op}"]["post"]
        for name in sorted(OPS):
            operation = _build_op_operation(OPS[name], generic_operation)
            document["paths"][f"/v1/ops/{name}"] = {"post": operation}
        return document

    def _document_body(self, model: type[BaseModel]) -> dict[str, Any]:
        """Return the request body object of `model`, and record the schemas that it refers to."""
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        self._body_schemas.update(schema.pop("$defs", {}))
        content = {
            JSON_MEDIA_TYPE: {"schema": schema},
            BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}},
        }
        return {"required": True, "content": content}


def _build_op_operation(op: Op, generic_operation: dict[str, Any]) -> dict[str, Any]:
    """Return `generic_operation` with the signature, description and example of `op`."""
    info, content = describe_op(op), generic_operation["requestBody"]["content"]
    json_content = {**content[JSON_MEDIA_TYPE], "example": info["example"]["request"]}
    return {
        "tags": ["ops"],
        "operationId": op.name,
        "summary": info["signature"],
        "description": f"{info['doc']}\n\n```python\n{info['example']['text']}\n```",
        "requestBody": {"required": True, "content": {**content, JSON_MEDIA_TYPE: json_content}},
        "responses": generic_operation["responses"],
    }
