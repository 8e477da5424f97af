"""Truncated SVD of a degree-normalized user-item matrix X, by randomized subspace iteration.

It is fitted on a bounded sample of users. Items are indexed by descending popularity, and only the
first MAX_ITEMS are included.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # submodules load on first use, which shortens worker startup

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

MAX_ITEMS = 50_000
OVERSAMPLING = 16
ITERATION_COUNT = 4
# The index of the eigenvalue that is the cutoff in `compute_filter_gains`.
FILTER_CUTOFF_INDEX = 32
USER_DEGREE_EXPONENT = -0.3
ITEM_DEGREE_EXPONENT = -0.25


@dataclass(frozen=True)
class TruncatedSvd:
    """The leading right singular vectors of X, and the corresponding eigenvalues of X.T @ X."""

    storage_keys = ("basis", "eigenvalues")

    basis: Array  # items x rank, with orthonormal columns
    eigenvalues: Array  # the squared singular values, in descending order

    def compute_filter_gains(self, damping: float) -> Array:
        """Compute the low-pass gain e / (e + damping * cutoff) for each eigenvalue e.

        The cutoff is the eigenvalue at FILTER_CUTOFF_INDEX, or the last non-zero one if that is
        earlier. Unlike a hard truncation, this filter needs no rank tuned to the data.
        """
        last_nonzero_index = max(int(np.count_nonzero(self.eigenvalues)) - 1, 0)
        cutoff = self.eigenvalues[min(FILTER_CUTOFF_INDEX, last_nonzero_index)]
        return self.eigenvalues / np.maximum(self.eigenvalues + damping * cutoff, 1e-30)

    def project_users(self, matrix: Csr, item_user_counts: Array) -> Array:
        """Degree-normalize `matrix` (users x items) and project it on `basis` (users x rank)."""
        return scale_by_degree(matrix, item_user_counts[: len(self.basis)]) @ self.basis


def compute_item_scales(item_user_counts: Array) -> Array:
    return item_user_counts.astype(np.float32) ** np.float32(ITEM_DEGREE_EXPONENT)


def scale_by_degree(matrix: Csr, item_user_counts: Array) -> Csr:
    """Return X: the first `len(item_user_counts)` columns of `matrix`, normalized by degree.

    X[u, i] = matrix[u, i] * degree(u)^USER_DEGREE_EXPONENT * degree(i)^ITEM_DEGREE_EXPONENT, which
    down-weights active users and popular items.
    """
    submatrix = matrix[:, : len(item_user_counts)]
    user_degrees = np.maximum(sparse.get_row_lengths(matrix), 1).astype(np.float32)
    user_scales = user_degrees ** np.float32(USER_DEGREE_EXPONENT)
    values = submatrix.data * compute_item_scales(item_user_counts)[submatrix.indices]
    return sparse.replace_values(submatrix, values * user_scales[sparse.get_row_indices(submatrix)])


def initialize_basis(
    item_count: int, rank: int, seed: int, previous_basis: Array | None = None
) -> Array:
    """Return an orthonormal `item_count` x min(`rank` + OVERSAMPLING, `item_count`) matrix.

    The columns are Gaussian. For a warm start, the leading ones are `previous_basis` plus noise.
    """
    shape = (item_count, min(rank + OVERSAMPLING, item_count))
    basis = np.random.default_rng(seed).standard_normal(shape, np.float32)
    if previous_basis is not None:
        reused_count = min(previous_basis.shape[1], shape[1])
        noise = basis[:, :reused_count] * (1e-3 / np.sqrt(item_count))
        basis[:, :reused_count] = previous_basis[:, :reused_count] + noise
    return orthonormalize_columns(basis)


def run_subspace_iteration(
    matrix: Csr, basis: Array, rank: int, iteration_count: int
) -> tuple[TruncatedSvd, Array]:
    """Approximate the rank-`rank` SVD of `matrix`, starting from the orthonormal `basis`.

    Also return the last product matrix.T @ matrix @ basis, from which the iteration can resume.
    """
    gram_product = multiply_by_gram(matrix, basis)
    for _ in range(iteration_count - 1):
        basis = orthonormalize_columns(gram_product)
        gram_product = multiply_by_gram(matrix, basis)
    return compute_nystrom_svd(basis, gram_product, rank), gram_product


def multiply_by_gram(matrix: Csr, basis: Array) -> Array:
    """Return matrix.T @ matrix @ basis without materializing the Gram matrix."""
    return matrix.T @ (matrix @ basis)


def orthonormalize_columns(vectors: Array) -> Array:
    """Return the Q factor of the thin QR decomposition of `vectors`, in C order."""
    return np.ascontiguousarray(scipy.linalg.qr(vectors, mode="economic")[0])


def compute_nystrom_svd(basis: Array, gram_product: Array, rank: int) -> TruncatedSvd:
    """Compute the `rank` leading eigenpairs of X.T @ X by the Nystrom approximation.

    With Y = `gram_product` = X.T @ X @ basis, the approximation is Y @ inv(basis.T @ Y) @ Y.T, so
    it also uses the last product. Eigenpairs beyond the numerical rank of X are zero.
    """
    gram_product = gram_product.astype(np.float64)
    ritz_values, ritz_vectors = np.linalg.eigh(basis.T @ gram_product)
    is_nonzero = ritz_values > max(1e-5 * ritz_values[-1], 0)
    factor = gram_product @ (ritz_vectors[:, is_nonzero] / np.sqrt(ritz_values[is_nonzero]))
    eigenvalues, rotation = np.linalg.eigh(factor.T @ factor)
    eigenvalues, rotation = eigenvalues[::-1][:rank], rotation[:, ::-1][:, :rank]
    eigenvectors = fix_signs(factor @ (rotation / np.sqrt(eigenvalues)))
    padding = rank - len(eigenvalues)
    padded_basis = np.pad(eigenvectors, ((0, 0), (0, padding))).astype(np.float32)
    return TruncatedSvd(padded_basis, np.pad(eigenvalues, (0, padding)))


def fix_signs(eigenvectors: Array) -> Array:
    """Negate each column whose dot product with a fixed random vector is negative.

    This resolves the sign ambiguity of eigenvectors, and is robust to rounding errors.
    """
    reference_vector = np.random.default_rng(0).standard_normal(len(eigenvectors))
    return eigenvectors * np.where(reference_vector @ eigenvectors < 0, -1, 1)
