"""Connect to a bucket with the usual credentials, in any process, and explain what goes wrong."""

import contextlib
import errno
import functools
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from shardmill.storage.errors import MissingExtraError, StorageError, TransientError, UsageError
from shardmill.storage.stores.base import FIRST_PROCESS

_NATIVE = "obstore._obstore"
_OPTIONS = {
    "client_options": {
        "allow_http": True,  # Only an endpoint that the user names can be plain HTTP.
        "timeout": timedelta(minutes=10),  # For a whole request, such as the copy of a large part.
        "read_timeout": timedelta(minutes=2),
    },
    "retry_config": {"max_retries": 4},
}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE (AWS_SKIP_SIGNATURE=true if public)",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_BAD_CREDENTIALS = re.compile(
    "InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|AuthenticationFailed"
)

# By process id. What a child inherits is kept but never touched, as its threads are gone.
_libraries: dict[int, Any] = {}
_locks: dict[int, threading.Lock] = {}


def connect(bucket: str) -> Any:
    """This process's obstore client for `scheme://bucket`."""
    settings = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    return _connect(bucket, os.getpid(), settings)


@functools.cache
def _connect(bucket: str, process: int, settings: object) -> Any:
    with _locks.setdefault(process, threading.Lock()):
        if process not in _libraries:
            if _NATIVE in sys.modules and process != FIRST_PROCESS:  # The caller may have used it too.
                _load_afresh()
            _libraries[process] = importlib.import_module("obstore.store")
    options = _OPTIONS | (_aws_options(bucket) if bucket.startswith("s3:") else {})
    try:
        return _libraries[process].from_url(bucket, **options)
    except Exception:
        raise _unauthenticated(bucket, "the settings in the environment are incomplete or wrong") from None


def _load_afresh() -> None:
    """Let the next import of obstore start new threads, in a child such as a DataLoader's worker.

    Its thread pool starts once per loaded library, so after a fork every request would wait for ever.
    A copy of the library under another name has a pool of its own.
    """
    installed = importlib.util.find_spec("obstore")
    assert installed
    assert installed.submodule_search_locations
    native = importlib.machinery.PathFinder.find_spec(_NATIVE, installed.submodule_search_locations)
    assert native
    assert native.origin
    for name in [name for name in sys.modules if name.partition(".")[0] == "obstore"]:
        del sys.modules[name]
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        spec = importlib.util.spec_from_file_location(_NATIVE, shutil.copy(native.origin, folder))
        assert spec
        assert spec.loader
        try:
            sys.modules[_NATIVE] = importlib.util.module_from_spec(spec)
        except ImportError as error:
            raise StorageError(
                f"a forked process cannot load obstore ({error}): set TMPDIR to a folder that is not noexec"
            ) from None
        spec.loader.exec_module(sys.modules[_NATIVE])


def _aws_options(bucket: str) -> dict[str, Any]:
    """obstore finds keys in the environment and the machine's role by itself, but not profiles."""
    if os.environ.get("AWS_ACCESS_KEY_ID") or _is_true("AWS_SKIP_SIGNATURE"):
        return {}
    has_role = any(map(os.environ.get, _ROLE_VARIABLES))
    files = (
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    if os.environ.get("AWS_PROFILE") or any(os.path.isfile(os.path.expanduser(file)) for file in files):
        return _profile_options(bucket)
    if _is_true("AWS_EC2_METADATA_DISABLED") and not has_role:
        raise _unauthenticated(bucket, "no credentials were found")
    return {}


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _profile_options(bucket: str) -> dict[str, Any]:
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise StorageError(str(MissingExtraError("reading AWS profiles", "aws"))) from None
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        # botocore renews credentials ten minutes before they expire, so they are asked for more often.
        provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
        provider()
        endpoint = session.client("s3").meta.endpoint_url
    except ValueError:
        raise _unauthenticated(bucket, "no credentials were found") from None
    except (BotoCoreError, ClientError) as error:
        raise _unauthenticated(bucket, str(error)) from None
    is_usual = endpoint.endswith(".amazonaws.com") and ".vpce." not in endpoint
    return {"credential_provider": provider, "config": {} if is_usual else {"endpoint": endpoint}}


def _unauthenticated(url: str, cause: str) -> StorageError:
    return StorageError(f"cannot sign in to {url} ({cause}): set {_CREDENTIALS[url[:2]]}")


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    """Raise obstore's errors as a store's. Their own text is left out, as it may quote a signed request."""
    try:
        yield
    except Exception as error:
        # Classes are compared by name, since each loaded copy of the library has its own.
        if isinstance(error, OSError | ValueError) or type(error).__module__.startswith(("obstore", "pyo3")):
            raise _explain(url, type(error).__name__, str(error)) from None
        raise


def _explain(url: str, kind: str, text: str) -> Exception:
    bucket = "/".join(url.split("/")[:3])
    status = int(match[1]) if (match := re.search(r"status code: (\d{3})", text)) else None
    code = match[1] if (match := re.search(r"<Code>(\w+)</Code>", text)) else ""
    answer = f"HTTP {status} {code}".rstrip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return UsageError(f"there is no bucket {bucket}: check its name and the endpoint, or create it")
    if _BAD_CREDENTIALS.fullmatch(code) or status == 401:
        return _unauthenticated(bucket, f"the credentials were refused with {answer}")
    if re.search(r"/latest/api/token|/computeMetadata/|/identity/oauth2/", text):
        return _unauthenticated(bucket, "no credentials were found")
    if kind in ("FileNotFoundError", "NotFoundError") or status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if kind == "AlreadyExistsError":
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    if status == 403:
        return PermissionError(errno.EACCES, "access is denied to the credentials in use", url)
    if status == 412:
        return OSError(errno.EINVAL, "it changed while it was being read", url)
    if status == 416:
        return EOFError("the file ends before the bytes that were asked for")
    if "incorrectly configured region" in text or code == "AuthorizationHeaderMalformed":
        return StorageError(f"{bucket} is in another region: set AWS_REGION")
    if kind in ("InvalidPathError", "ValueError") or re.search("empty path segment|illegal character", text):
        return StorageError(f"{url} is or holds a name with '//', '..' or a control character: rename it")
    if status is None:
        return TransientError(f"the connection to {bucket} failed: check the network and the endpoint")
    if code == "RequestTimeout" or status in (408, 409, 429) or (status >= 500 and status not in (501, 507)):
        return TransientError(f"{bucket} is failing or busy ({answer}): try again later")
    return OSError(errno.EINVAL, f"the server answered {answer}", url)
