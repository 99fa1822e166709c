import typing

import pytest

import otelprof
from otelprof._core.settings import DEFINITIONS, Options, resolve_settings


def test_an_argument_wins_over_its_variable_which_wins_over_the_default():
    environ = {"OTELPROF_START_STEP": " 7 ", "OTELPROF_RUN_ID": "theirs", "OTELPROF_ROLE": ""}
    settings = resolve_settings({"run_id": "mine"}, environ)
    assert (settings.run_id, settings.start_step, settings.role) == ("mine", 7, None)


def test_keyword_arguments_cover_every_setting():
    assert typing.get_type_hints(Options).keys() == DEFINITIONS.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks_per_trace": 0}, "ranks_per_trace=0: expected 1 or more"),
        ({"shutdown_timeout_s": float("nan")}, "finite"),
        ({"profile_ranks": "a-b"}, "0,8-11"),
        ({"protocol": "thrift"}, "grpc"),
        ({"endpoint": "ftp://x"}, "endpoint"),
        ({"schedule": 5}, "callable"),
    ],
)
def test_a_bad_setting_raises_at_start_up(options, message):
    with pytest.raises(ValueError, match=message):
        otelprof.profile(**options)


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'endpoint'"):
        otelprof.profile(endpont="x")


def test_a_bad_header_is_not_quoted():
    with pytest.raises(ValueError) as caught:
        resolve_settings({}, {"OTELPROF_HEADERS": "Bearer hunter2"})
    assert "OTELPROF_HEADERS" in str(caught.value) and "hunter2" not in str(caught.value)
