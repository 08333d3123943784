"""A moto S3 server on loopback, with fault injection."""

import logging
from contextlib import contextmanager
from threading import Thread
from uuid import uuid4

import boto3
import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-value"
_STATUS_CODES = {"InternalError": 500, "AccessDenied": 403, "ExpiredToken": 400}


class S3Server:
    """`intercept` is called with each request, and returns an S3 error code or None."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.intercept = None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        endpoint = f"http://127.0.0.1:{self._server.port}"
        self.storage_options = {"key": ACCESS_KEY, "secret": SECRET_KEY, "endpoint_url": endpoint}
        self.environment = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # Retries would only make the injected faults slow.
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
        )

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def create_bucket(self):
        name = f"bucket-{uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        return name

    def list_keys(self, bucket):
        return [
            item["Key"] for item in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])
        ]

    @contextmanager
    def inject_fault(self, code, condition=lambda request: True):
        """Answer the requests that meet `condition` with the S3 error `code`."""
        self.intercept = lambda request: code if condition(request) else None
        try:
            yield
        finally:
            self.intercept = None

    def _handle_request(self, environ, start_response):
        request, intercept = Request(environ), self.intercept
        if not (code := intercept and intercept(request)):
            return self._moto(environ, start_response)
        request.get_data()
        body = f"<Error><Code>{code}</Code><Message>Injected {code}</Message></Error>"
        return Response(body, _STATUS_CODES.get(code, 501))(environ, start_response)


@pytest.fixture(scope="module")
def s3():
    """A server that the `AWS_*` variables point to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with S3Server() as server:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            s3fs.S3FileSystem.clear_instance_cache()
            yield server


@pytest.fixture
def bucket(s3):
    return s3.create_bucket()
