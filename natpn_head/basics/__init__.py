"""What every layer uses: limits, warnings, atomic writes, settings and saved parts."""
