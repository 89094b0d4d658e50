"""What tests share: oracles, rigs and helpers."""
