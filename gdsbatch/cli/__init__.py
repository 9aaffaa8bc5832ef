"""The `gdsbatch` command: doctor, bench and cache."""
