"""The DTM as scikit-learn estimators."""

from __future__ import annotations

from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from dtmrecon.analysis.clustering.mean_shift import mean_shift
from dtmrecon.core.arrays import Floats, Indices, Points
from dtmrecon.core.errors import InputError, NoSurfaceError
from dtmrecon.dtm.distance import DTM
from dtmrecon.dtm.levels import choose_level
from dtmrecon.runtime import extras
from dtmrecon.spatial.kdtree import build_kdtree
from dtmrecon.spatial.neighbors import find_nearest_point

extras.import_optional("sklearn", "dtmrecon.estimators")

from sklearn.base import BaseEstimator, ClusterMixin, OutlierMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["DTMMeanShift", "DTMOutlierDetector", "DTMTransformer"]


class DTMTransformer(TransformerMixin, BaseEstimator):
    """Transform points to one feature, `dtm`: their distance to the measure of the training points.

    Parameters
    ----------
    k, m0, q : as for `dtmrecon.DTM`

    Attributes
    ----------
    dtm_ : the `DTM` of the training points
    """

    def __init__(self, *, k: float | None = None, m0: float | None = None, q: float = 2.0) -> None:
        self.k, self.m0, self.q = k, m0, q

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        self.dtm_ = DTM(_validate_training_data(self, X), k=self.k, m0=self.m0, q=self.q)
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Return the distances, shape (query_count, 1), in the units of X."""
        queries = _validate_queries(self, X)
        return self.dtm_(queries)[:, None]

    def get_feature_names_out(self, input_features: Any = None) -> Floats:
        check_is_fitted(self)
        return np.array(["dtm"], dtype=object)


class DTMOutlierDetector(OutlierMixin, BaseEstimator):
    """Label a point as an outlier, -1, if its distance to the training measure exceeds a level.

    Parameters
    ----------
    k, m0, q : as for `dtmrecon.DTM`
    contamination : the fraction of outliers among the training points, which may exceed 0.5
        "auto" uses the level at which the gaps between inliers close.

    Attributes
    ----------
    dtm_ : the `DTM` of the training points
    offset_ : the negated level, in the units of X
    """

    def __init__(
        self,
        *,
        k: float | None = None,
        m0: float | None = None,
        q: float = 2.0,
        contamination: float | Literal["auto"] = "auto",
    ) -> None:
        self.k, self.m0, self.q, self.contamination = k, m0, q, contamination

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        self._fit(X)
        return self

    def fit_predict(self, X: ArrayLike, y: Any = None) -> Indices:
        distances = self._fit(X)
        if distances is None:
            distances = self.dtm_(self.dtm_.points)
        return np.where(-distances >= self.offset_, 1, -1)

    def score_samples(self, X: ArrayLike) -> Floats:
        """Return the negated distances, shape (query_count,). Outliers score lower."""
        queries = _validate_queries(self, X)
        return -self.dtm_(queries)

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return `score_samples(X) - offset_`, which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Indices:
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _fit(self, X: ArrayLike) -> Floats | None:
        """Fit, and return the training points' distances if they were computed."""
        fraction = self.contamination
        if fraction != "auto" and not (isinstance(fraction, Real) and 0 < fraction < 1):
            raise InputError(f'contamination must be "auto" or between 0 and 1, not {fraction!r}')
        self.dtm_ = DTM(_validate_training_data(self, X), k=self.k, m0=self.m0, q=self.q)
        if fraction == "auto":
            try:
                self.offset_ = -choose_level(self.dtm_)
            except NoSurfaceError:  # most points coincide; those are the inliers
                self.offset_ = 0.0
            return None
        distances = self.dtm_(self.dtm_.points)
        self.offset_ = float(np.quantile(-distances, fraction))
        return distances


class DTMMeanShift(ClusterMixin, BaseEstimator):
    """Cluster points by mean-shift on the distance to a measure.

    Parameters
    ----------
    k, m0, clusters, prominence : as for `dtmrecon.mean_shift`

    Attributes
    ----------
    labels_ : shape (point_count,), numbered from 0 by decreasing cluster mass
    cluster_centers_ : shape (cluster_count, dimension), the modes
    k_ : the value of k that was used
    """

    def __init__(
        self,
        *,
        k: float | None = None,
        m0: float | None = None,
        clusters: int | None = None,
        prominence: float | None = None,
    ) -> None:
        self.k, self.m0, self.clusters, self.prominence = k, m0, clusters, prominence

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        points = _validate_training_data(self, X)
        result = mean_shift(points, **self.get_params())
        self.labels_, self.cluster_centers_, self.k_ = result.labels, result.modes, result.k
        self._tree = build_kdtree(points)
        return self

    def predict(self, X: ArrayLike) -> Indices:
        """Return the label of each query's nearest training point, shape (query_count,)."""
        queries = _validate_queries(self, X)
        return self.labels_[self._tree.order[find_nearest_point(self._tree, queries)[0]]]


def _validate_training_data(estimator: BaseEstimator, X: ArrayLike) -> Points:
    """Validate and copy X, so that later changes to it do not affect the model."""
    return validate_data(estimator, X, dtype=np.float64, order="C", copy=True)


def _validate_queries(estimator: BaseEstimator, X: ArrayLike) -> Points:
    check_is_fitted(estimator)
    return validate_data(estimator, X, dtype=np.float64, order="C", reset=False)
