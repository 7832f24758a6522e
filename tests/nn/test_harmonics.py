import numpy as np

from molbatch.nn.harmonics import components, gaunt, harmonics


def directions(seed):
    points = np.random.default_rng(seed).normal(size=(20, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def basis(points):
    return np.stack([np.ones(len(points)), *harmonics(*points.T)], axis=1)


def test_the_harmonics_obey_the_addition_theorem():
    u, v = directions(0), directions(1)
    for degree in range(4):
        legendre = np.polynomial.Legendre.basis(degree)((u * v).sum(1))
        products = (basis(u) * basis(v))[:, components(degree)].sum(1)
        np.testing.assert_allclose(products, (2 * degree + 1) * legendre, atol=1e-12)


def test_gaunts_coefficients_give_the_product_everywhere():
    a, b = np.zeros((2, 16))
    a[:4], b[:9] = np.arange(1, 5), np.arange(9, 0, -1)
    at = basis(directions(2))
    np.testing.assert_allclose(at @ np.einsum("a,b,abc", a, b, gaunt()), (at @ a) * (at @ b))
