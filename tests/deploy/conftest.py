# These need tools that the other tests do not, so they run only when named:
# `./dev test deploy` and `./dev test image`.
collect_ignore = ["test_validators.py", "test_image.py"]
