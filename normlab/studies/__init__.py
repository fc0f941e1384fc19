"""Many runs: sweeps, their reports, forecasts and reproductions."""
