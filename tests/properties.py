"""Settings for the property tests: the same examples on every run, and more of them on a GPU."""

from hypothesis import HealthCheck, settings

from tests.conftest import HAS_GPU


def seeded(quick, on_gpu):
    return settings(
        max_examples=on_gpu if HAS_GPU else quick,
        derandomize=True,
        deadline=None,
        database=None,
        # The fixtures only force a tier.
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
