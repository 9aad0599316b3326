"""How often `Diagnostics` names a planted fault, and whether it stays silent on healthy runs."""
