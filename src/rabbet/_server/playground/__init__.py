"""The playground: a page that talks to the server through its public API alone."""

from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

# Listed here, since `mimetypes` asks the system, and some call JavaScript plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    folder + file.name: file
    for folder in ("", "client/")  # the second is built from sdks/typescript, and kept here so that no Node is needed
    for file in (files(__name__) / f"static/{folder}").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
_HEADERS = {
    # Trusted Types with no policy make the browser refuse to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def serve_file(request: Request) -> Response:
    if (name := request.path_params.get("name", "index.html")) not in _FILES:
        raise HTTPException(404, "The playground has no such file.")
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return Response(_FILES[name].read_bytes(), media_type=media_type, headers=_HEADERS)
