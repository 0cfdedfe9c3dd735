"""`dynaxla.device`: a torch device whose tensors live on one of XLA's. Nothing loads this unasked.

registration    what torch is told, once
module          ``torch.pjrt``, which is to this device what ``torch.cuda`` is to a GPU
kernels         allocation, copies, and the few ops that need more than a rule
composites      ops that are made of others
optimizers      fused steps, and what a GradScaler calls
dispatch        every op that has a rule
recipes         from one call of such an op to a step
buckets         which sizes of such a call are symbols
host            the other ops
autocast        which ops it casts
sharding        `dynaxla.shard`
checkpoints     what ``torch.distributed.checkpoint`` asks a tensor
"""
