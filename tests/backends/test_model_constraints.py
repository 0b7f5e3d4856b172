"""The bounds of the model constraints cache."""

from shim.backends.detection import MAX_CACHED_MODELS, MAX_EXCLUSIONS, ModelConstraints, get_model_constraints
from shim.model.exclusions import PARAMETER, Exclusion


def test_cache_is_bounded_and_retains_a_model_in_use():
    in_use = get_model_constraints("http://127.0.0.1/v1", "real", None)
    for number in range(2 * MAX_CACHED_MODELS):
        get_model_constraints("http://127.0.0.1/v1", f"made-up-{number}", None)
        assert get_model_constraints("http://127.0.0.1/v1", "real", None) is in_use
    assert get_model_constraints.cache_info().currsize == MAX_CACHED_MODELS


def test_only_the_newest_exclusions_are_retained():
    constraints = ModelConstraints()
    exclusions = [Exclusion(PARAMETER, f"top_k={value}") for value in range(2 * MAX_EXCLUSIONS)]
    constraints.add_exclusions(exclusions)
    assert list(constraints.exclusions) == exclusions[MAX_EXCLUSIONS:]
