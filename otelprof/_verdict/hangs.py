"""Stalls: which rank the others are waiting for."""

from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from otelprof._core.step_record import Stall
from otelprof._verdict.causes import cause_of, place_in_words
from otelprof._verdict.evidence import grouped
from otelprof._verdict.finding import Finding, count, duration, listed, sentence
from otelprof._verdict.run import Run

_ADVICE = {
    "skipped_collective": "Look for a branch that only some ranks take, such as an early "
    "`continue`, a shorter data set or logging on one rank.",
    "communication": "Every rank entered the collective. Check the network, and that all ranks "
    "pass it the same group and sizes.",
}
_READ_THE_STACK = "The stall or pause span's code.stacktrace shows where it is."


def find_stalls(run: Run, ended: Collection[int]) -> list[Finding]:
    """One finding for each hang. `ended` holds the ranks that died or failed."""
    return [_describe(run, hang, ended) for hang in hangs_of(run)]


def hangs_of(run: Run) -> list[list[Stall]]:
    """The stalls of each hang, with the pauses of the ranks that the others waited for."""
    episodes: list[list[Stall]] = []
    for stall in sorted(run.stalls, key=lambda stall: (stall.step or 0, stall.rank)):
        last = episodes[-1] if episodes else []
        # A rank that skipped a collective may get a step or two ahead before it waits.
        near = last and (stall.step or 0) - (last[0].step or 0) <= 2
        if near and all(other.rank != stall.rank for other in last):
            last.append(stall)
        else:
            episodes.append([stall])
    return [hang for episode in episodes if (hang := _hang_in(episode))]


def _hang_in(episode: list[Stall]) -> list[Stall]:
    by_kind = grouped(episode, lambda stall: stall.kind)
    stalls, pauses = by_kind.get("stall", []), by_kind.get("pause", [])
    waiting = [stall for stall in stalls if stall.phase in ("collective", "backward", "jit")]
    if not waiting:
        return stalls
    # To wait for a rank that evaluates or saves is no hang, unless the wait ends the job.
    survived = all(stall.outcome != "died" for stall in episode)
    if "work" in by_kind and waiting == stalls and survived and not pauses:
        return []
    if all(stall.outcome == "recovered" for stall in stalls):
        pauses = [replace(pause, outcome="recovered") for pause in pauses]
    return stalls + pauses


def _culprits(run: Run, stalls: list[Stall], ended: Collection[int]) -> tuple[list[int], str, str]:
    """Who is at fault, the cause, and what they did."""
    waiting = [stall for stall in stalls if stall.in_collective]
    elsewhere = [stall for stall in stalls if not stall.in_collective]
    awaited = Counter(stall.last_collective for stall in waiting).most_common(1)
    collective = (awaited[0][0] if awaited else None) or "a collective"
    everyone = range(run.world_size) if run.world_size else run.ranks()
    absent = sorted(set(everyone) - {stall.rank for stall in stalls})
    if gone := [rank for rank in absent if rank in ended]:
        return gone, "death", "ended early"
    if not waiting:
        # With collectives unmarked, those in backward may be waiting for the rest.
        waiting = [stall for stall in stalls if stall.phase == "backward"]
        elsewhere = [stall for stall in stalls if stall.phase != "backward"]
    if not waiting and any(stall.phase != "jit" for stall in stalls):
        # JAX's collectives are inside its programs.
        waiting = [stall for stall in stalls if stall.phase == "jit"]
        elsewhere = [stall for stall in stalls if stall.phase != "jit"]
    if waiting:
        ahead = [s for s in elsewhere if (s.step or 0) > max(w.step or 0 for w in waiting)]
        if ahead and len(ahead) == len(elsewhere):
            return _ranks(ahead), "skipped_collective", f"skipped {collective}"
        if elsewhere:
            # Pipeline stages may wait outside collectives, so blame the furthest behind.
            fewest = min(stall.collectives or 0 for stall in elsewhere)
            behind = [stall for stall in elsewhere if (stall.collectives or 0) == fewest]
            return _ranks(behind), _cause(behind[0]), f"never reached {collective}"
        if odd := _out_of_step(waiting):
            usual = next(stall for stall in waiting if stall not in odd)
            skipped = usual.last_collective or "a collective"
            return _ranks(odd), "skipped_collective", f"skipped {skipped}"
        if absent and len(absent) <= len(waiting):
            return absent, "skipped_collective", f"never entered {collective}"
        return [], "unknown" if absent else "communication", ""
    if len(stalls) == 1:
        return [stalls[0].rank], _cause(stalls[0]), "stopped"
    counts = Counter(stall.collectives for stall in stalls if stall.collectives is not None)
    if len(counts) > 1:
        behind = [stall for stall in stalls if stall.collectives == min(counts)]
        return _ranks(behind), _cause(behind[0]), "entered the fewest collectives"
    return [], _cause(stalls[0]) if len({stall.phase for stall in stalls}) == 1 else "unknown", ""


def _ranks(stalls: Sequence[Stall]) -> list[int]:
    return sorted(stall.rank for stall in stalls)


def _cause(stall: Stall) -> str:
    return cause_of(stall.phase) if stall.phase else "unknown"


def _out_of_step(waiting: list[Stall]) -> list[Stall]:
    """Among ranks that all wait, those at another place than the rest."""

    def place(stall: Stall) -> tuple[int, int, str]:
        return stall.step or 0, -(stall.collectives or 0), stall.last_collective or ""

    places = Counter(map(place, waiting))
    most = [where for where, ranks in places.items() if ranks == max(places.values())]
    # In a tie, a rank that got further with no more collectives has left one out.
    if len({where[:2] for where in most}) < len(most):
        return []
    return [stall for stall in waiting if place(stall) != min(most)]


def _position(stall: Stall) -> str:
    words = "before its first step" if stall.step is None else f"in step {stall.step}"
    if stall.in_collective:
        words += f", inside {stall.last_collective or 'a collective'}"
    elif stall.phase:
        words += f", {place_in_words(stall.phase)}"
    if stall.collectives is not None:
        words += f", having entered {count(stall.collectives, 'collective')}"
    return words


def _describe(run: Run, stalls: list[Stall], ended: Collection[int]) -> Finding:
    culprits, cause, did = _culprits(run, stalls, ended)
    guilty = [stall for stall in stalls if stall.rank in culprits]
    others = [stall for stall in stalls if stall.rank not in culprits]
    shown = (guilty or stalls)[0]
    step = (others or stalls)[0].step
    waited_ns = max(stall.waited_ns for stall in stalls)
    recovered = all(stall.outcome == "recovered" for stall in stalls)
    summary = "The job hung" + ("" if step is None else f" in step {step}")
    summary += f" for {duration(waited_ns)}, and recovered" if recovered else ""
    if culprits:
        summary += f": {listed('rank', culprits)} {did}"
        if guilty and shown.phase and cause != "skipped_collective":
            summary += f", stuck {place_in_words(shown.phase)}"
    elif all(stall.in_collective for stall in stalls):
        summary += f": {listed('rank', _ranks(stalls))} waited in a collective"

    evidence = [
        f"{sentence(listed('rank', _ranks(same)))} stopped {position}."
        for position, same in list(grouped(guilty + others, _position).items())[:6]
    ]
    if silent := set(culprits) - {stall.rank for stall in stalls} - set(ended):
        evidence.append(f"{sentence(listed('rank', silent))} reported no stall.")
    evidence += [f"Open on rank {shown.rank}: {ranges}" for ranges in shown.open_ranges[:3]]
    phase = "collective" if cause in ("skipped_collective", "death") else shown.phase
    return Finding(
        kind="stall",
        rank=culprits[0] if len(culprits) == 1 else None,
        phase=phase,
        cause=cause,
        summary=summary + ".",
        evidence=evidence,
        advice=_ADVICE.get(cause, "" if cause == "death" else _READ_THE_STACK),
        ranks=culprits or _ranks(stalls),
        step=step,
        steps=sorted({stall.step for stall in stalls if stall.step is not None}),
        lost_ns=waited_ns,
        stacks=shown.stacks or None,
        trace_id=shown.trace_id,
    )
