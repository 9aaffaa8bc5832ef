"""From keys to plans to arrays."""
