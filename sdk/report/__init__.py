"""What a trajectory file says about a model, and how two files differ, with intervals that respect groups."""

from tokengym.sdk.report.summary import Comparison, Report, compare, report

__all__ = ["Comparison", "Report", "compare", "report"]
