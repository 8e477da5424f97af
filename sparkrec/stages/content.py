"""Fit the content model on the item features, and embed the unrated items."""

from sparkrec.dataset.splitting import FINAL_SPLIT
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.ranking.content_model import ContentModel
from sparkrec.ranking.item_catalogue import ItemFeatureVectors
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.spark.stage_context import StageContext, StageResult


def run_stage(context: StageContext) -> StageResult:
    """Return the new items' embeddings, and a `ContentModel` for each temporal holdout split."""
    model, rated_item_count = context.model, context.model.stats.item_count
    vectors = model.load_artifact("features", "described", ItemFeatureVectors).vectors
    content_models = {
        split.name: ContentModel.from_rated_items(
            vectors[:rated_item_count],
            model.load_artifact("trends", split.name, ItemTrends).user_counts,
            model.load_artifact("topics", split.name, TruncatedSvd),
        )
        for split in model.splits
        # Only a temporal holdout has new items to calibrate on.
        if split.has_times or split.name == FINAL_SPLIT
    }
    embeddings = content_models.pop(FINAL_SPLIT).embed_new_items(vectors[rated_item_count:])
    return StageResult({"unrated": embeddings, **content_models})
