"""The base of everything that an archive stores."""

import msgspec


class Stored(msgspec.Struct, forbid_unknown_fields=True):
    """Part of a file format. Every field names its key, so its Python name is free to change."""
