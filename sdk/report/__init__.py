"""What a trajectory file says about a model, and how two files differ, with intervals that respect groups."""

from tokengym.sdk.report.behaviour import Behaviour, Change
from tokengym.sdk.report.summary import Comparison, Report, compare, report

__all__ = ["Behaviour", "Change", "Comparison", "Report", "compare", "report"]
