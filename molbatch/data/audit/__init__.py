"""The audit's checks name the frames at fault. docs/datasets.md gives each one's evidence."""

from molbatch.data.audit.audit import find_faults
from molbatch.data.audit.finding import Finding

__all__ = ["Finding", "find_faults"]
