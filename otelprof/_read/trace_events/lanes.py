"""The threads and streams of a Trace Event file, whose names may come after their events."""

import re
from typing import Any, NamedTuple

from otelprof._core import attributes as names
from otelprof._core.model import Attributes, Lane
from otelprof._read.fields import as_int
from otelprof._read.names import clean_text
from otelprof._read.trace_events.stream import Event, text_of

_DEVICE_LABEL = re.compile(r"([A-Z]PU|MTIA|MLU|MUSA) (\d{1,9})")
_STREAM = re.compile(r"(?:stream )?(\d{1,18})(?:\.0)?")
_THREAD = re.compile(r"thread \d+(?: \((.*)\))?")
_AS_CUDA = {"gpu", "hip", "glow"}


class Place(NamedTuple):
    """Ids are text, as one file may write both 5555 and "5555"."""

    pid: str
    tid: str
    # In a container, a process and thread can have the same numbers as a device and stream.
    on_device: bool = False
    # The id of an asynchronous operation, which has a lane to itself.
    track: str = ""


class Lanes:
    def __init__(self) -> None:
        self.places: dict[Lane, Place] = {}
        self.process_names: dict[str, str] = {}
        self.thread_names: dict[tuple[str, str], str] = {}
        # The processes in which ops, frames or launches were seen, in order.
        self.hosts: dict[str, None] = {}
        self.family = "cuda"
        self._lanes: dict[Place, Lane] = {}
        self._labels: dict[str, str] = {}

    def at(self, place: Place) -> Lane:
        lane = self._lanes.get(place)
        if lane is None:
            lane = self._lanes[place] = Lane()
            self.places[lane] = place
        return lane

    def add_metadata(self, event: Event) -> None:
        what, pid = text_of(event.name), text_of(event.pid)
        raw = event.args.get("labels" if what == "process_labels" else "name")
        text = clean_text(text_of(raw)).strip() if raw is not None else ""
        if what == "process_name":
            self.process_names[pid] = text
        elif what == "process_labels":
            self._labels[pid] = text
        elif what == "thread_name":
            self.thread_names[pid, text_of(event.tid)] = text

    def finish(self, device_properties: Any) -> None:
        """Fill in every lane, now that all is known."""
        listed = device_properties if isinstance(device_properties, list) else []
        models = {
            as_int(device.get("id")): clean_text(device["name"])
            for device in listed
            if isinstance(device, dict) and isinstance(device.get("name"), str)
        }
        devices = {place.pid for place in self._lanes if place.on_device}
        devices |= {pid for pid, label in self._labels.items() if _DEVICE_LABEL.fullmatch(label)}
        for place, lane in self._lanes.items():
            if place.on_device or (place.pid in devices and place.pid not in self.hosts):
                self._fill_stream(lane, place, models)
            else:
                self._fill_thread(lane, place)

    def _fill_stream(self, lane: Lane, place: Place, models: dict[int | None, str]) -> None:
        family, number = self.family, as_int(place.pid)
        if label := _DEVICE_LABEL.fullmatch(self._labels.get(place.pid, "")):
            number = int(label[2])
            family = family if label[1] == "GPU" else label[1].lower()
        lane.device = f"{'cuda' if family in _AS_CUDA else family}:{number or 0}"
        lane.nests = False
        # The list holds the visible devices only, so a number need not be in it.
        alike = set(models.values())
        if model := models.get(number) or (alike.pop() if len(alike) == 1 else None):
            lane.attributes += ((names.DEVICE_NAME, model),)
        if stream := _STREAM.fullmatch(place.tid):
            lane.attributes += ((names.STREAM, int(stream[1])),)

    def _fill_thread(self, lane: Lane, place: Place) -> None:
        number = as_int(place.tid)
        name = self.thread_names.get((place.pid, place.tid), "")
        if padded := _THREAD.fullmatch(name):
            name = padded[1] or ""
        attributes: Attributes = () if number is None else ((names.THREAD_ID, number),)
        if name := name or ("" if number is not None else clean_text(place.tid)):
            attributes += ((names.THREAD_NAME, name),)
        if place.track:
            attributes = ((names.ARGS_PREFIX + "id", clean_text(place.track.partition(" ")[0])),)
        lane.attributes = attributes
