"""The messages and the service stub, as generate_stubs.sh makes them from proto/."""
