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


def network(seed=0):
    torch.manual_seed(seed)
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


def any_difference_raises_before_it_meets_split_tensors(folder):
    rank, rows = dist.get_rank(), own_rows(torch.ones(4, 6))
    fast = on_xla(lambda x, y: (x[:, : y.shape[0]] * y).sum())
    differing = {
        r"\[4, 4]; rank 1: float32\[4, 5]": lambda: rows[:, : 4 + rank].sum(),
        r"\[4]; rank 1: float32\[5]": lambda: fast(rows, torch.ones(4 + rank, device="pjrt")),
        "number 2.0; rank 1: the size or number 3.0": lambda: rows * (2.0 + rank),
        r"aten.sum\S*; rank 1: aten.amax": lambda: (rows.sum, rows.amax)[rank](),
        r"move to the device \(rank 0.*values": lambda: torch.full((3,), rank).to("pjrt"),
        r"shard \(rank 0.*values": lambda: dynaxla.shard(torch.full((3,), rank), (None,)),
        r"mul.* \(rank 0: float32\[] with the values": lambda: rows * (rows.sum() / (1 + rank)),
        r"graph \(rank 0.*values": lambda: fast(rows, torch.ones(6, device="pjrt") * rank),
        r"int64\[1] with the values": lambda: rows[:, torch.tensor([rank])],
        r"float32\[6] with the values": lambda: rows * rows[0].clone().copy_(torch.ones(6) * rank),
    }
    for message, call in differing.items():
        with pytest.raises(dynaxla.DynaxlaError, match=message):
            call()
    total = rows.sum()
    if rank == 0:
        assert (total / 2).item() == 12
    assert (rows * total).sum().item() == 24 * 24


def assert_equal_in_both(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    torch.testing.assert_close(*both, rtol=0, atol=0)


def ranks_that_are_seeded_apart_hold_one_model(folder):
    model = dynaxla.shard(network(seed=dist.get_rank()), "auto")
    wanted = network().state_dict()
    torch.testing.assert_close(model.state_dict(), wanted, check_device=False, rtol=0, atol=0)
    torch.manual_seed(dist.get_rank())
    nn.init.normal_(model[1].bias)
    fast = on_xla(lambda ids: (model(ids) * nn.functional.dropout(model[3].bias)).square().mean())
    fast(own_rows(torch.zeros(8, 4, dtype=torch.long))).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert 0 < model[3].bias.grad.count_nonzero().item() < 64
    assert_equal_in_both({name: x.cpu() for name, x in model.state_dict().items()})
    # It has no rule, and so draws in ATen.
    counts = torch.full((16,), 100.0, device="pjrt")
    assert_equal_in_both(torch.binomial(counts, counts / 200).cpu())


def a_checkpoint_replaces_weights_that_differed(folder):
    checkpoint.save(dynaxla.shard(network(), "auto").state_dict(), checkpoint_id=folder / "parts")
    model, ids = network(seed=1 + dist.get_rank()).to("pjrt"), torch.arange(32).view(8, 4)
    with pytest.raises(dynaxla.DynaxlaError, match=r"float32\[64, 32] with the values"):
        model(own_rows(ids))
    checkpoint.load(model.state_dict(), checkpoint_id=folder / "parts")
    torch.testing.assert_close(model(own_rows(ids)).cpu(), network()(ids))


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
    for call in (rows.sum, lambda: own_rows(torch.ones(4, 5))):
        with pytest.raises(dynaxla.DynaxlaError, match=f"rank {victim} of the mesh has ended"):
            call()


SCENARIOS = [
    changing_lengths_give_the_losses_of_one_process,
    a_model_on_meta_is_loaded_in_parts,
    uneven_lengths_raise_in_both_and_name_the_ranks,
    any_difference_raises_before_it_meets_split_tensors,
    ranks_that_are_seeded_apart_hold_one_model,
    a_checkpoint_replaces_weights_that_differed,
    one_ranks_bad_index_raises_in_both,
]

if __name__ == "__main__":
    hosts.SILENCE_SECONDS = 6
    dist.init_process_group("gloo")
    dynaxla.device("cpu", mesh={"data": 4})
    for scenario in [*SCENARIOS * (os.environ["VICTIM"] == "1"), a_killed_rank_raises_in_the_other]:
        scenario(Path(sys.argv[1]))
        print("passed:", scenario.__name__, flush=True)
