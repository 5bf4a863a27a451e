"""The review loop on a running head: its log, what to label next, and its versions."""
