"""Select the `Method` implementation from the settings."""

from sparkrec.config import Settings
from sparkrec.methods.hybrid import HybridMethod
from sparkrec.methods.paper import PaperMethod
from sparkrec.methods.protocol import Method


def create_method(settings: Settings) -> Method:
    return PaperMethod(settings) if settings.is_paper_method else HybridMethod(settings)
