import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dsemiboost.similarity.product import multiply_factorized


@given(st.integers(0, 2**31), st.integers(1, 30), st.integers(0, 20))
def test_factorized_product_equals_scipy(seed, n_distinct, n_halo):
    rng = np.random.default_rng(seed)
    block = sparse.random_array((25, 25 + n_halo), density=0.1, format="csr", rng=rng)
    ids = rng.integers(n_distinct, size=block.shape[1])
    table = np.exp(rng.uniform(-30, 30, (n_distinct, 7)))  # the range of E and R
    np.testing.assert_allclose(multiply_factorized(block, ids, table), block @ table[ids], 1e-5)
