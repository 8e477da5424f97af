"""The validation rules for ratings and events, shared by the commands and `Recommender`."""

from dataclasses import replace

from sparkrec.config import Settings
from sparkrec.model.model import Model
from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.validation import ValidationRules

# The training ratings may not include the scale's minimum or maximum, so a later rating may exceed
# their range by this fraction of the range.
SCALE_MARGIN = 0.5


def build_event_rules(settings: Settings, options: ReadOptions) -> ValidationRules:
    """Return the rules for training events. Only implicit feedback allows a missing user."""
    schema = column_roles.EVENTS if settings.is_implicit else column_roles.RATINGS
    nullable_roles = ("user",) if settings.is_implicit else ()
    return ValidationRules(schema, options, settings.scale.min, settings.scale.max, nullable_roles)


def build_later_event_rules(model: Model, options: ReadOptions) -> ValidationRules:
    """Return the rules for events that are applied to `model`: its read options and its scale."""
    rules = build_event_rules(model.settings, options.apply_stored_options(model.read_options))
    return apply_model_scale(rules, model)


def apply_model_scale(rules: ValidationRules, model: Model) -> ValidationRules:
    """Return `rules` with bounds that reject a rating far outside the scale of `model`."""
    if model.settings.is_implicit:
        return rules
    stats = model.stats
    margin = SCALE_MARGIN * (stats.max_rating - stats.min_rating)
    return replace(
        rules,
        min_rating=stats.min_rating - margin if rules.min_rating is None else rules.min_rating,
        max_rating=stats.max_rating + margin if rules.max_rating is None else rules.max_rating,
    )
