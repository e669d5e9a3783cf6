"""Programs that drive the peers. Each runs in its own environment, as their needs conflict."""
