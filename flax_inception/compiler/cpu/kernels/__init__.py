"""The kernels. Each does one task of one step."""
