"""The portable solver, written once against the Array API and the backend primitives."""
