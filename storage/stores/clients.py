"""Connect to a bucket with the usual credentials, in any process, and explain what goes wrong.

No other module imports obstore. This one reloads its native library and reads the text of its errors, neither
of which is public, so check both before raising its upper bound in pyproject.toml.
"""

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
_OPTIONS: dict[str, Any] = {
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
    "InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|TokenRefreshRequired|AuthenticationFailed"
)
_BUSY = re.compile("Throttl|SlowDown|TooMany|LimitExceeded|RequestTimeout|Busy")
# The refusals that concern one object. Only these can fail a file, and so let `--on-error skip` leave it out.
_DENIED = ("AccessDenied", "AuthorizationPermissionMismatch", "KMS.AccessDeniedException")
_UNREADABLE = {
    "InvalidObjectState": "it is archived, and must be restored first",
    "BlobArchived": "it is archived, and must be restored first",
    "KMS.DisabledException": "the key that encrypts it is disabled",
    "KMS.NotFoundException": "the key that encrypts it is gone",
}

# By process id. What a child inherits is kept but never touched, as its threads are gone.
_libraries: dict[int, Any] = {}
_locks: dict[int, threading.Lock] = {}


class RangeIgnoredError(TransientError):
    """The server answered a request for a range with other bytes."""


class DroppedError(TransientError):
    """The server closed the connection under a request that obstore does not repeat by itself."""


class UnexplainedError(StorageError):
    """The server refused a request and gave no reason, as it does for any HEAD request."""


def connect(bucket: str, credentials: tuple[tuple[str, str], ...] = ()) -> Any:
    """Return this process's obstore client for `scheme://bucket`. `credentials` come before any others."""
    settings = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    return _connect(bucket, os.getpid(), settings, credentials)


def begin_upload(client: Any, path: str, **options: Any) -> Any:
    """Begin an upload, with the copy of obstore that `connect` loaded in this process."""
    return importlib.import_module("obstore").open_writer(client, path, **options)


@functools.cache
def _connect(bucket: str, process: int, settings: object, credentials: tuple[tuple[str, str], ...]) -> Any:
    with _locks.setdefault(process, threading.Lock()):
        if process not in _libraries:
            if _NATIVE in sys.modules and process != FIRST_PROCESS:  # The caller may have used it too.
                _load_afresh()
            _libraries[process] = importlib.import_module("obstore.store")
    given = dict(credentials)
    options = _OPTIONS | (
        _aws_options(bucket) if bucket.startswith("s3:") and "aws_access_key_id" not in given else {}
    )
    if given:
        options["config"] = options.get("config", {}) | given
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
    """Return the client options of an AWS profile, if one applies. obstore finds keys and roles by itself."""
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
def explained(url: str, *, is_creating: bool = False) -> Iterator[None]:
    """Raise obstore's errors as a store's. Their own text is left out, as it may quote a signed request.

    obstore calls every conflict "already exists", which is true only of a write that `is_creating` a new key.
    """
    try:
        yield
    except Exception as error:
        # Classes are compared by name, since each loaded copy of the library has its own.
        if isinstance(error, OSError | ValueError) or type(error).__module__.startswith(("obstore", "pyo3")):
            raise _explain(url, type(error).__name__, str(error), is_creating) from None
        raise


def _explain(url: str, kind: str, text: str, is_creating: bool) -> Exception:
    bucket = "/".join(url.split("/")[:3])
    status = int(match[1]) if (match := re.search(r"status code: (\d{3})", text)) else None
    # A request that deletes many keys succeeds, and has a code for each key that was refused.
    code = match[1] if (match := re.search(r"(?:<Code>|\(code: )([\w.]+)(?:</Code>|\))", text)) else ""
    answer = f"HTTP {status} {code}".rstrip() if status else code
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return UsageError(f"there is no bucket {bucket}: check its name and the endpoint, or create it")
    if _BAD_CREDENTIALS.fullmatch(code) or status == 401:
        return _unauthenticated(bucket, f"the credentials were refused with {answer}")
    if re.search(r"/latest/api/token|/computeMetadata/|/identity/oauth2/", text):
        return _unauthenticated(bucket, "no credentials were found")
    if "incorrectly configured region" in text or code == "AuthorizationHeaderMalformed":
        return StorageError(f"{bucket} is in another region: set AWS_REGION")
    if code == "RequestTimeTooSkewed":
        return TransientError(f"{bucket} refuses the time on {os.uname().nodename}: set that machine's clock")
    if is_creating and kind == "AlreadyExistsError":
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    if is_creating and status == 501:
        return NotImplementedError(f"{bucket} has no conditional writes")
    if fault := _fault_of_object(url, kind, text, status, code):
        return fault
    if kind in ("InvalidPathError", "ValueError") or re.search("empty path segment|illegal character", text):
        return StorageError(f"{url} is or holds a name with '//', '..' or a control character: rename it")
    if re.search(r"non-partial response|Requested \d+\.\.\d+, got", text):
        return RangeIgnoredError(f"{bucket} ignored a request for a range of {url}: try again")
    if not answer:
        failure = DroppedError if "kind: Interrupted" in text else TransientError
        return failure(f"the connection to {bucket} failed: check the network and the endpoint")
    if _BUSY.search(code) or status in (None, 408, 409, 429) or (status and status >= 500 and status != 501):
        return TransientError(f"{bucket} is failing or busy ({answer}): try again later")
    refusal = StorageError if code else UnexplainedError
    return refusal(f"the server answered {answer} for {url}: check the bucket's settings and your access")


def _fault_of_object(url: str, kind: str, text: str, status: int | None, code: str) -> Exception | None:
    """Return the error for an answer that concerns this object alone, and None for any other."""
    if kind in ("FileNotFoundError", "NotFoundError") or status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if code in _DENIED:
        return PermissionError(errno.EACCES, "access is denied to the credentials in use", url)
    if code in _UNREADABLE:
        return OSError(errno.EINVAL, _UNREADABLE[code], url)
    if "Content-Length Header missing" in text:
        return OSError(errno.EINVAL, "it is served with no length: store it with no Content-Encoding", url)
    if status == 412:
        return OSError(errno.EINVAL, "it changed while it was being read", url)
    if status == 416:
        return EOFError("the file ends before the bytes that were asked for")
    if status == 507:
        return OSError(errno.ENOSPC, f"the server has no room, and answered HTTP 507 {code}".rstrip(), url)
    return None
