"""Functions from a spec to a spec. The core and the drivers know none of them."""
