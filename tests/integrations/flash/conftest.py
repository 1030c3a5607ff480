import flash_stand_in  # noqa: F401
