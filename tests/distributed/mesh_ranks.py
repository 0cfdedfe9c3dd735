"""What each of two processes does on one mesh of four CPU devices. `test_mesh_of_hosts` runs it."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn

import dynaxla
from dynaxla.devices import hosts
from tests.helpers import on_xla


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 64))


def own_rows(whole):
    return dynaxla.shard(whole.chunk(2)[dist.get_rank()], ("data",))


def changing_lengths_give_the_losses_of_one_process(folder):
    plain, model = network(), dynaxla.shard(network(), "auto")
    fast = on_xla(model, dynamic=True, compile="background")
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-2) for m in (plain, model)]
    for length in (20, 9, 3):
        ids = torch.randint(64, (8, length))
        # The slower rank must come to the same executables.
        time.sleep(0.2 * dist.get_rank())
        losses = plain(ids).square().mean(), fast(own_rows(ids)).square().mean()
        torch.testing.assert_close(losses[1].cpu(), losses[0])
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not dynaxla.stats().fallback_ops and not dynaxla.stats().served_in_aten


def a_model_on_meta_is_loaded_in_parts(folder):
    checkpoint.save(dynaxla.shard(network(), "auto").state_dict(), checkpoint_id=folder / "split")
    with torch.device("meta"):
        model = network()
    dynaxla.shard(model, "auto")
    dynaxla.reset_stats()
    checkpoint.load(model.state_dict(), checkpoint_id=folder / "split")
    assert dynaxla.stats().uploaded_bytes < 0.6 * sum(p.nbytes for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), network().state_dict(), check_device=False)


def uneven_lengths_raise_in_both_and_name_the_ranks(folder):
    part = torch.ones(2, 5 + dist.get_rank())
    for move in (lambda: dynaxla.shard(part, ("data",)), lambda: part.to("pjrt")):
        with pytest.raises(dynaxla.DynaxlaError, match=r"rank 0: \w*\[2, 5]; rank 1: \w*\[2, 6]"):
            move()
    assert own_rows(torch.ones(4, 5)).sum().item() == 20


def one_ranks_bad_index_raises_in_both(folder):
    ids = torch.zeros(8, 4, dtype=torch.long)
    ids[-1, 0] = 64
    with pytest.raises(IndexError):
        on_xla(dynaxla.shard(network(), "auto"))(own_rows(ids)).sum().item()


def a_killed_rank_raises_in_the_other(folder):
    rows, victim = own_rows(torch.ones(4, 5)), int(os.environ["VICTIM"])
    assert rows.sum().item() == 20
    dist.barrier()
    if dist.get_rank() == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        rows.sum().item()
    with pytest.raises(dynaxla.DynaxlaError, match=f"rank {victim} of the mesh has ended"):
        own_rows(torch.ones(4, 5))


SCENARIOS = [
    changing_lengths_give_the_losses_of_one_process,
    a_model_on_meta_is_loaded_in_parts,
    uneven_lengths_raise_in_both_and_name_the_ranks,
    one_ranks_bad_index_raises_in_both,
]

if __name__ == "__main__":
    hosts.SILENCE_SECONDS = 6
    dist.init_process_group("gloo")
    dynaxla.device("cpu", mesh={"data": 4})
    for scenario in [*SCENARIOS * (os.environ["VICTIM"] == "1"), a_killed_rank_raises_in_the_other]:
        scenario(Path(sys.argv[1]))
        print("passed:", scenario.__name__, flush=True)
