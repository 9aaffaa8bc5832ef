"""A module for each container, which says where the bytes of an array lie."""
