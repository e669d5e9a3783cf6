# These need tools that the other tests do not, so they run only when named:
# `./dev test deploy`, `./dev test image` and `./dev test wheel`.
collect_ignore = ["test_validators.py", "test_image.py", "test_wheel.py"]
