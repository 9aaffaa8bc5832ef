"""From counts to attenuation, and finding the rotation axis."""
