"""From a flag to a better head: the algorithms behind explain, audit, discover and select."""
