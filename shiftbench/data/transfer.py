"""HTTP transfers that resume from a partial file (RFC 9110, section 14)."""

import re
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from time import sleep
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import shiftbench
from shiftbench.data.limits import check_free_space
from shiftbench.files import describe_file_error
from shiftbench.progress import notify, report_progress

CHUNK_BYTES = 2**20
MEGABYTE = 10**6
TIMEOUT_SECONDS = 60
RETRY_DELAYS_SECONDS = (0.0, 1.0, 4.0)
"""Before consecutive retries. The sequence restarts whenever the file reaches a new size."""
TRANSFER_ERRORS = (OSError, HTTPException)


class Transfer:
    """The download of `url` into `file`, which may already hold its first bytes."""

    def __init__(self, url: str, file: Path) -> None:
        self.url, self.file = url, file
        self.is_range_ignored = False
        """Whether the server answered the last range request with the whole file."""

    def get_size(self) -> int:
        """Return the number of bytes that `file` holds."""
        return self.file.stat().st_size if self.file.exists() else 0

    def complete(self) -> None:
        """Download the rest of the file, and resume after each interruption.

        Raises:
            OSError: No byte could be fetched, the retries are used up, or the disk is full.
            HTTPException: The retries are used up.
        """
        largest_size, delays = self.get_size(), iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return self._request_remainder()
            except TRANSFER_ERRORS as error:
                size = self.get_size()
                if size > largest_size:
                    largest_size, delays = size, iter(RETRY_DELAYS_SECONDS)
                delay = next(delays, None)
                if delay is None or not size or describe_file_error(error):
                    raise
                notify(f"The download stopped after {size:,} bytes ({error}). Resuming.")
                sleep(delay)

    def _request_remainder(self) -> None:
        offset = self.get_size()
        # Some hosts refuse the default User-Agent of HTTP libraries.
        headers = {"User-Agent": f"shiftbench/{shiftbench.__version__}"}
        if offset:
            headers["Range"] = f"bytes={offset}-"
        try:
            response = urlopen(Request(self.url, headers=headers), timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            error.close()
            if offset and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # No byte follows `offset`. The caller's checksum tells if all are right.
            raise
        with response:
            start, total = _parse_range(response, offset)
            self.is_range_ignored = bool(offset) and response.status == HTTPStatus.OK
            if total is not None:
                check_free_space(self.file.parent, total - offset, f"Downloading {self.url}")
            self._write_body(response, start, total)

    def _write_body(self, response: HTTPResponse, start: int, total: int | None) -> None:
        size, total_megabytes = start, total and -(-total // MEGABYTE)
        with (
            self.file.open("ab") as stream,
            report_progress("Megabytes", total_megabytes, start // MEGABYTE) as set_completed,
        ):
            stream.truncate(start)
            # Unlike `read`, `read1` holds back no bytes that an interruption would lose.
            while chunk := response.read1(CHUNK_BYTES):
                size += stream.write(chunk)
                stream.flush()
                set_completed(-(-size // MEGABYTE))
        if total is not None and size < total:
            raise HTTPException(f"received {size:,} of {total:,} bytes")


def _parse_range(response: HTTPResponse, offset: int) -> tuple[int, int | None]:
    """Return the position of the body's first byte, and the size of the whole file if known."""
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        if offset and response.headers.get_content_type() == "text/html":
            raise HTTPException("the server sent a web page instead of the rest of the file")
        return 0, response.length
    content_range = response.headers.get("Content-Range", "")
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", content_range)
    if not match or int(match[1]) > offset:
        raise HTTPException(f"requested bytes from {offset}, got Content-Range {content_range!r}")
    return int(match[1]), int(match[2]) + 1 if match[3] == "*" else int(match[3])
