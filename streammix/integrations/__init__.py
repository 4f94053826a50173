"""Adapters for training frameworks. Each imports its framework, so `import streammix` needs none of them."""
