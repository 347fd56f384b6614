"""`report`: what runs in int8, on which back end, and why the rest does not."""

from tritonq.conversion.report.table import Report, fold_numbers, report

__all__ = ["Report", "fold_numbers", "report"]
