"""Selects the topics that cross in one direction, and translates their prefixes."""

import itertools
import re


def filter_to_pattern(topic_filter: str) -> str:
    """Returns a regular expression for `topic_filter`. paho's matcher is slow enough to limit the bridge's
    throughput."""
    pattern = "/".join("[^/]*" if level == "+" else re.escape(level) for level in topic_filter.split("/"))
    pattern = ".*" if topic_filter == "#" else pattern.replace(re.escape("/#"), "(?:/.*)?")
    return rf"(?!\$){pattern}" if topic_filter[0] in "+#" else pattern


def filters_overlap(first: str, second: str) -> bool:
    """Returns whether some topic matches both filters. The rule for a leading $ is ignored."""
    for levels in itertools.zip_longest(first.split("/"), second.split("/")):
        if "#" in levels:
            return True
        if None in levels or (levels[0] != levels[1] and "+" not in levels):
            return False
    return True


class Route:
    """Maps `source_prefix` followed by a match for one of `filters` to `target_prefix` followed by that match.

    Attributes:
        subscriptions: The filters with `source_prefix`.
        target_filters: The filters with `target_prefix`.
    """

    def __init__(self, filters: list[str], source_prefix: str, target_prefix: str) -> None:
        self.subscriptions = list(dict.fromkeys(source_prefix + topic_filter for topic_filter in filters))
        self.target_filters = list(dict.fromkeys(target_prefix + topic_filter for topic_filter in filters))
        self._source_prefix, self._target_prefix = source_prefix, target_prefix
        self._pattern = re.compile("|".join(map(filter_to_pattern, self.subscriptions)) or "(?!)", re.DOTALL)

    def overlaps(self, reverse: Route) -> bool:
        """Returns whether a topic may match both this route and `reverse`, the route of the other direction."""
        return any(filters_overlap(ours, theirs) for ours in self.subscriptions for theirs in reverse.target_filters)

    def count_matches(self, topic: str) -> int:
        """Returns how many of `subscriptions` match the source's `topic`."""
        return sum(bool(re.fullmatch(filter_to_pattern(text), topic, re.DOTALL)) for text in self.subscriptions)

    def translate(self, topic: str) -> str | None:
        """Returns the target's topic for the source's `topic`, or None if it matches no filter."""
        if not topic.startswith(self._source_prefix) or not self._pattern.fullmatch(topic):
            return None
        return self._target_prefix + topic[len(self._source_prefix) :]
