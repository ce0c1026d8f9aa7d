"""Many runs in one folder, here or on a cluster, and their comparison."""
