"""What post-training adds to a step's rows before its objective sees them.

Each method stands in for the loader, so the loop and the step are those of pretraining.
"""

from typing import Any

from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.preparation.stages import Prepared

from ..parallel.ranks import Ranks
from ..planning.plan import Plan


class Method:
    """This one is plain training, which takes the loader's rows as they are."""

    def __init__(self, plan: Plan, prepared: Prepared, ranks: Ranks) -> None:
        self.plan, self.prepared, self.ranks = plan, prepared, ranks
        self.loader = prepared.loader(plan.rows)
        self.tokens_per_row = self.loader.tokens_per_row

    def batch(self, first: int, count: int) -> Batch:
        """Rows `first` to `first + count`. All processes call this together."""
        return self.loader.batch(first, count)

    def validate(self, model: GPT) -> dict[str, Any]:
        """Held-out scores of its own. The lowest `val_criterion` marks the best checkpoint."""
        return {}
