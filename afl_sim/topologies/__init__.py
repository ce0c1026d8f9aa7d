"""Who sends to whom, beyond a star: edge servers under a cloud, and peers on a graph."""
