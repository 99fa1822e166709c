"""Which phase a range's name stands for, in a profile that does not say."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Matched against a name's words, in lower case and joined by single spaces.
_PATTERNS = {
    phase: re.compile(pattern)
    for phase, pattern in {
        "data": r"^(data|batch|input|inputs|load|loading|fetch|io)$"
        r"|\b(data ?load(er|ing)?|loader|data (wait|fetch)|input pipeline|iterator get next"
        r"|(load|get|next|fetch|read|copy|wait for|wait) (data|batch|input)s?)\b",
        "forward": r"\b(forward|fwd|loss)\b",
        "backward": r"\b(backward|bwd|backprop)\b",
        "optimizer": r"\b(optimi[sz]er|optim|opt step|zero grad)\b|^(opt|update|optimi[sz]e)$",
        "collective": r"\b(all ?reduce|all ?gather|reduce ?scatter|all ?to ?all|barrier"
        r"|collectives?)\b|^(comms?|communication|sync|broadcast|grad sync|sync grad(ient)?s)$",
        "gc": r"^(gc|gc collect|garbage collection)$",
        "compile": r"^(re)?compil(e|ation)$|\bdynamo timed\b",
        "checkpoint": r"^(checkpoint(ing)?|ckpt|save)$"
        r"|\b(save (checkpoint|ckpt|model)|(checkpoint|ckpt) sav(e|ing))\b",
    }.items()
}


@lru_cache(maxsize=4096)
def phase_named(name: str) -> str | None:
    """The phase of `data`, `## forward ##` or `Optimizer.step#SGD.step`; None if not just one."""
    words = " ".join(_WORD.findall(name[:200])).lower().replace("loss backward", "backward")
    found = [phase for phase, pattern in _PATTERNS.items() if pattern.search(words)]
    return found[0] if len(found) == 1 else None
