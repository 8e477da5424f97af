"""Every ranking signal, and the lookup tables that follow from their declarations."""

from sparkrec.ranking.signals.adoption_lag import AdoptionLagSignal
from sparkrec.ranking.signals.community_svd import CommunitySvdSignal
from sparkrec.ranking.signals.content_similarity import ContentSimilaritySignal
from sparkrec.ranking.signals.implicit_als import ImplicitAlsSignal
from sparkrec.ranking.signals.item_regression import ItemRegressionSignal
from sparkrec.ranking.signals.partition_coverage import PartitionCoverageSignal
from sparkrec.ranking.signals.popularity import ActivitySignal, PopularitySignal
from sparkrec.ranking.signals.predicted_rating import PredictedRatingSignal
from sparkrec.ranking.signals.protocol import Signal
from sparkrec.ranking.signals.repeats import RepeatSignal
from sparkrec.ranking.signals.transitions import TransitionSignal
from sparkrec.ranking.signals.trend import TrendSignal
from sparkrec.ranking.signals.truncated_svd import SvdSignal
from sparkrec.ranking.signals.user_knn import UserKnnSignal

SIGNALS: tuple[type[Signal], ...] = (
    ItemRegressionSignal,
    UserKnnSignal,
    TransitionSignal,
    SvdSignal,
    CommunitySvdSignal,
    ImplicitAlsSignal,
    PartitionCoverageSignal,
    PopularitySignal,
    TrendSignal,
    ActivitySignal,
    PredictedRatingSignal,
    RepeatSignal,
    AdoptionLagSignal,
    ContentSimilaritySignal,
)
FEATURE_SPECS = {feature.name: feature for signal in SIGNALS for feature in signal.features}
PRIOR_TERM_WEIGHTS = {term: weights for signal in SIGNALS for term, weights in signal.terms.items()}
