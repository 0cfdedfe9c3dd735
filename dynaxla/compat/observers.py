"""torch's logs and profiler."""

import torch

profiler_is_on = torch.autograd._profiler_enabled

recompiles_log = torch._logging.getArtifactLogger("torch._dynamo.dynaxla", "recompiles")
"""The logger that ``TORCH_LOGS=recompiles`` turns on. Its name gives it Dynamo's handler."""
