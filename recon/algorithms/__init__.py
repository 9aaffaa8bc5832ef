"""Filtered back-projection: blocks of attenuation in, slabs out."""
