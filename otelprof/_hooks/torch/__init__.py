"""The insides of the PyTorch front end."""

from otelprof._hooks.torch.uncompiled import uncompiled
from otelprof._record import profiled_thread, ranges, session, window

# Where a job enters our recording code, which cannot mark itself because it never imports torch.
for _entrance in (
    ranges.range,
    ranges.mark,
    ranges.describe,
    ranges.Range.begin,
    ranges.Range.end,
    session.Session.start,
    session.Session.step,
    session.Session.begin_step,
    session.Session.end_step,
    session.Session.pause,
    session.Session.resume,
    session.Session.stop,
    window.Windows.before_backward,
    window.Windows.after_backward,
    window.Windows.cut_short,
    profiled_thread.Interruption.__bool__,
    profiled_thread.ProfiledThread.on_event,
):
    uncompiled(_entrance)
