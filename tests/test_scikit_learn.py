import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from fsjax import Detector, FewSOME, NeuTraLAD

pytestmark = pytest.mark.integration


# The checks' data sets are tables, and too small for a rate of 0.05.
SMALL = {"false_alarm_rate": 0.3, "folds": 2}
ROUNDING = {"check_methods_subset_invariance": "It allows 1e-7, less than float32 rounds by."}


@parametrize_with_checks(
    [
        Detector(**SMALL),
        FewSOME(backbone="none", kind="table", embedding_size=8, epochs=1, **SMALL),
        NeuTraLAD(transformations=2, epochs=1, **SMALL),
    ],
    expected_failed_checks=lambda estimator: ROUNDING if isinstance(estimator, NeuTraLAD) else {},
)
def test_conventions(estimator, check):
    check(estimator)
