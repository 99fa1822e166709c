"""The headers for a request: the settings' own, and what the headers file holds now."""

from collections.abc import Mapping

from otelprof._core.destination import Destination
from otelprof._core.headers import read_headers_file
from otelprof._otlp.transports.outcome import Refused
from otelprof._otlp.transports.problems import Problems


class RequestHeaders:
    def __init__(self, destination: Destination, problems: Problems) -> None:
        self._destination = destination
        self._problems = problems
        self._from_file: dict[str, str] | None = None

    def read(self) -> Mapping[str, str] | Refused:
        """A file that is being replaced can be missing or empty, so its last content stands in."""
        destination = self._destination
        if destination.headers_file is None:
            return destination.headers
        try:
            found = read_headers_file(destination.headers_file, grpc=destination.protocol == "grpc")
        except ValueError as error:
            fault = f"the headers file {destination.headers_file} cannot be used: {error}"
            self._problems.headers_file_fault = fault
            if self._from_file is None:
                return Refused(fault, unauthorized=True)
        else:
            self._problems.headers_file_fault = None
            if found != self._from_file:
                self._problems.hide([*found.values(), *(self._from_file or {}).values()])
                self._from_file = found
        return {**destination.headers, **self._from_file}
