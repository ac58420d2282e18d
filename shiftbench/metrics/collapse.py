"""Whether an agent ends well below the source model, and since when."""

import numpy as np

from shiftbench.metrics.measures import BEHIND, is_behind

SHORTEST_COLLAPSE = 1000
ENDING = 0.1


def collapse_onset(correct: np.ndarray, source_correct: np.ndarray, last_shift: int) -> int | None:
    """The samples seen when the agent fell behind for good, or None if it did not."""
    source_hits = np.append(0, np.cumsum(source_correct))
    # This rises while the agent merely keeps up, so chance cannot move its peak far.
    margin = np.append(0, np.cumsum(correct)) - BEHIND * source_hits
    onset, length = int(margin.argmax()), len(correct)
    if length - onset < SHORTEST_COLLAPSE:
        return None
    # Measured in the source's right answers, since nobody is behind where it gets none.
    ending = int(np.searchsorted(source_hits, (1 - ENDING) * source_hits[-1]))
    parts = [slice(max(onset, ending), length)]
    if last_shift > length / 2:
        # One domain that suits the agent badly is no collapse, though it comes last.
        parts.append(slice(onset, last_shift))
    # The onset was picked from every sample, which a single test would not allow for.
    if not is_behind(correct[onset:], source_correct[onset:], tests=length):
        return None
    return onset if all(is_behind(correct[part], source_correct[part]) for part in parts) else None
