"""The custom dropout keeps the mean, and the custom sums have the right gradient."""

import pytest


def test_dropout_keeps_its_rate_and_the_mean():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.models.networks import _apply_dropout

    kept = _apply_dropout(torch.ones(1001, 333), 0.2)
    assert kept.unique().tolist() == [0, 1.25]
    assert kept.mean().item() == pytest.approx(1, abs=0.01)


def test_the_gradient_of_the_sums_is_the_numerical_one():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.models.networks import _SumAndSquares

    vectors = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(_SumAndSquares.apply, vectors)
