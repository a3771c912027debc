"""Serve a model over HTTP: a JSON API at /v1/segment, and a web page on which to try it."""

import argparse
import dataclasses
import importlib.util
import os
import signal

from ..errors import UserError
from ..serving.limits import Limits
from ._arguments import add_model_arguments, load_predictor

REQUIRED_MODULES = ("fastapi", "httptools", "multipart", "skimage", "uvicorn")
LIMIT_HELP = {
    "max_upload_mb": "the maximum size of a request's body, in MiB",
    "max_megapixels": "the maximum size of an image; it can only be lowered",
    "max_expressions": "the maximum number of expressions in a request",
    "max_queue": "the maximum number of unanswered requests; further ones get status 429",
    "max_queue_mb": "the maximum total size of those requests and of the uploads in progress, in MiB",
    "upload_timeout": "the time in which a request's body must arrive, in seconds",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `refseg serve` to `parser`."""
    add_model_arguments(parser, default_model="cascade-base")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; 0.0.0.0 accepts other machines, which must send the token that the variable "
        "REFSEG_TOKEN sets or that the command generates and prints (default: 127.0.0.1)",
    )
    parser.add_argument("--port", type=int, help="the port to listen on (default: the first free port from 7860)")
    for field in dataclasses.fields(Limits):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=field.type,
            default=field.default,
            metavar="N",
            help=f"{LIMIT_HELP[field.name]} (default: {field.default})",
        )


def run(args: argparse.Namespace) -> None:
    """Serve until the process receives SIGINT or SIGTERM, and then answer the requests that were accepted."""
    if args.port is not None and not 0 < args.port < 2**16:
        raise UserError(f"--port must be in [1, 65535], got {args.port}")
    limits = Limits(**{name: getattr(args, name) for name in LIMIT_HELP})
    if missing_modules := [name for name in REQUIRED_MODULES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"the server needs {', '.join(missing_modules)}: run pip install -e '.[serve]' in your clone of refseg-jax"
        )

    from ..serving.access import TOKEN_VARIABLE, choose_token
    from ..serving.request_queue import RequestQueue
    from ..serving.server import Server, format_url, open_listener

    with open_listener(args.host, args.port) as listener:  # first, since loading the model may take minutes
        url = format_url(listener)
        token = choose_token(listener.getsockname()[0])
        server = Server(RequestQueue(load_predictor(args), limits), args.model, token)

        def print_address() -> None:
            print(f"Open {url} in a browser. The API is at {url}v1/segment. Ctrl-C stops the server.", flush=True)
            if token:
                source = f"the value of {TOKEN_VARIABLE}" if TOKEN_VARIABLE in os.environ else token
                print(f"The token is {source}\nA browser takes it as the password, with any user name.", flush=True)

        # After its shutdown uvicorn raises the signal again, and the default handler would kill the process.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.serve_until_stopped(listener, print_address)
