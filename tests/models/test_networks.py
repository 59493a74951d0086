"""The custom dropout keeps the mean, and the custom sums have the right gradient."""

import pytest


def test_dropout_keeps_its_rate_and_the_mean():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.models.networks import apply_dropout

    kept = apply_dropout(torch.ones(1001, 333), 0.2)
    assert kept.unique().tolist() == [0, 1.25]
    assert kept.mean().item() == pytest.approx(1, abs=0.01)


def test_the_gradient_of_the_sums_is_the_numerical_one():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.models.networks import _SumAndSquares

    vectors = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(_SumAndSquares.apply, vectors)


def test_fm_gives_the_same_logits_and_gradients_from_distinct_rows():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from clickmill.criteo import CRITEO
    from clickmill.models.networks import build_network
    from clickmill.models.settings import ModelSettings
    from clickmill.models.shape import ModelInputs, ModelShape
    from clickmill.schema import Column

    inputs = ModelInputs([Column("x", "int32")], [Column(n, "int32", ids=3) for n in "abc"], CRITEO)
    torch.manual_seed(0)
    network = build_network(ModelShape(inputs, ModelSettings(model="fm", embedding_dim=4)))
    dense, rows = torch.randn(20, 1), torch.randn(9, 5).requires_grad_()
    indices = torch.randint(9, (20, 3), dtype=torch.int32)
    found, expected = network.forward_rows(dense, rows, indices), network(dense, rows[indices])
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.sin().sum(), rows) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
