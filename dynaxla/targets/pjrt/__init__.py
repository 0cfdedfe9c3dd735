"""Any PJRT device, or a mesh of them, for tensors that stay on the CPU."""
