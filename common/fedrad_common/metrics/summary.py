"""The type of a task's scores."""

from typing import Any

# Scores by metric name, as stored in metrics.json. `cases` is always present, counts are integers,
# and undefined scores are omitted. `parts` and `baselines`, if present, hold nested summaries.
Summary = dict[str, Any]
