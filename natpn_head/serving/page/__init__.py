"""The review page's files, which are served as they are."""
