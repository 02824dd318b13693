"""`flightx.torch` with real DataLoaders, workers and process groups."""

import json
import os
import pickle
import signal
from itertools import islice

import psutil
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import flightx

ROWS = 1000


@pytest.fixture(scope="module")
def shards(fx):
    """Of very different sizes, and one is empty."""
    shard = "CASE WHEN value < 7 THEN 0 WHEN value % 4 = 0 THEN 2 ELSE 3 END"
    fx.sql(f"""CREATE EXCHANGE uneven PARTITION BY ({shard}) INTO 4
               WITH (retain = true) AS SELECT * FROM range({ROWS})""")
    return fx.shards("uneven")


def dataset_of(shards, batch_size=32, **options):
    return flightx.torch.Dataset(shards, batch_size, buffer_rows=200, **options)


def listed(batches):
    return [batch["value"].tolist() for batch in batches]


def rows_of(batches):
    return sorted(value for batch in batches for value in batch)


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 32), (3, 111), (3, 2), (7, 2000)])
def test_ranks_get_as_many_batches_and_every_row_once(shards, world_size, batch_size):
    datasets = [
        dataset_of(shards, batch_size, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    epochs = [listed(dataset) for dataset in datasets]
    assert {len(epoch) for epoch in epochs} == {len(datasets[0])}
    batches = [batch for epoch in epochs for batch in epoch]
    assert rows_of(batches) == list(range(ROWS))
    assert all(0 < len(batch) <= batch_size for batch in batches)


def test_too_few_rows_and_drop_last(fx, shards):
    few = fx.exchange("FROM range(2)", into=4)
    epochs = [listed(dataset_of(few, rank=rank, world_size=3)) for rank in range(3)]
    assert [len(epoch) for epoch in epochs] == [1] * 3
    assert {epoch[0][0] for epoch in epochs} == {0, 1}
    assert listed(dataset_of(fx.exchange("FROM range(0)", into=2))) == []
    for rank in range(3):
        epoch = listed(dataset_of(shards, 100, rank=rank, world_size=3, drop_last=True))
        assert [len(batch) for batch in epoch] == [100] * 3


def test_each_epoch_has_an_order_of_its_own(shards):
    dataset = dataset_of(shards)
    first, second = listed(dataset), listed(dataset)
    assert set(first[0]) != set(second[0]) and rows_of(first) == rows_of(second)
    dataset.set_epoch(0)
    assert listed(pickle.loads(pickle.dumps(dataset))) == listed(dataset) == first
    assert listed(dataset_of(shards, seed=1)) != first
    in_order = sum(listed(dataset_of(shards, shuffle=False)), [])
    assert in_order == shards.to_arrow()["value"].to_pylist()


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}], ids=str
)
def test_workers_give_the_same_batches_epoch_after_epoch(shards, options):
    alone = dataset_of(shards)
    expected = [sorted(listed(alone)) for _ in range(2)]
    dataset = dataset_of(shards)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, **options)
    assert [sorted(listed(loader)) for _ in range(2)] == expected
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        dataset.state_dict()
    dataset.set_epoch(0)
    assert sorted(listed(loader)) == expected[0]


@pytest.mark.parametrize("taken", [0, 7, 32, 33])
def test_an_exact_resume(shards, taken):
    dataset = dataset_of(shards)
    listed(dataset)
    batches = iter(dataset)
    listed(islice(batches, taken))
    state = json.loads(json.dumps(dataset.state_dict()))
    expected = [listed(batches), listed(dataset), listed(dataset)][taken > len(dataset) :][:2]

    resumed = dataset_of(shards)
    resumed.load_state_dict(state)
    resumed.set_epoch(state["epoch"])
    assert resumed.state_dict() == state
    assert [listed(resumed), listed(resumed)] == expected
    resumed.load_state_dict(state)
    assert sorted(listed(DataLoader(resumed, batch_size=None, num_workers=2))) == sorted(
        expected[0]
    )


def test_a_state_fits_the_same_rows_only(fx):
    def shuffled(seed, **options):
        return dataset_of(fx.exchange("FROM range(99)", into=2, shuffle=True, seed=seed), **options)

    state = shuffled(1).state_dict()
    shuffled(1).load_state_dict(state)
    with pytest.raises(ValueError, match="checksum of the rows"):
        shuffled(2).load_state_dict(state)
    with pytest.raises(ValueError, match="batch_size is 32, and not 8"):
        shuffled(1, batch_size=8).load_state_dict(state)


@pytest.mark.parametrize(("workers", "taken"), [(0, 5), (0, 33), (3, 5), (3, 31), (3, 33)])
def test_a_stateful_loader_resumes_exactly(shards, workers, taken):
    def new_loader():
        return StatefulDataLoader(dataset_of(shards), batch_size=None, num_workers=workers)

    loader = new_loader()
    batches = iter(loader)
    listed(islice(batches, taken))
    state = loader.state_dict()
    rest = listed(batches)
    expected = [rest, listed(loader)] if rest else [listed(loader), listed(loader)]
    resumed = new_loader()
    resumed.load_state_dict(state)
    assert [listed(resumed), listed(resumed)] == expected


def test_training_goes_on_from_its_checkpoint_after_a_worker_is_killed(shards):
    before = set(psutil.Process().children())
    loader = StatefulDataLoader(dataset_of(shards), batch_size=None, num_workers=2)
    batches = iter(loader)
    had = listed(islice(batches, 5))
    state = loader.state_dict()
    worker = (set(psutil.Process().children()) - before).pop()
    [deputy] = worker.children()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        os.kill(worker.pid, signal.SIGKILL)
        listed(batches)
    resumed = StatefulDataLoader(dataset_of(shards), batch_size=None, num_workers=2)
    resumed.load_state_dict(state)
    assert rows_of(had + listed(resumed)) == list(range(ROWS))
    assert not deputy.is_running() or deputy.status() == psutil.STATUS_ZOMBIE


def train(rank, dataset, folder):
    """Hangs unless every rank takes as many steps."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", world_size=3, rank=rank)
    epochs = []
    for _ in range(2):
        epochs.append([])
        for batch in DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork"):
            torch.distributed.all_reduce(torch.ones(1))
            epochs[-1].append(batch["value"].tolist())
    (folder / f"{rank}.json").write_text(json.dumps(epochs))
    torch.distributed.destroy_process_group()


def test_a_process_group_shares_one_dataset(shards, tmp_path):
    torch.multiprocessing.spawn(train, args=(dataset_of(shards), tmp_path), nprocs=3)
    ranks = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    for epoch in range(2):
        assert rows_of(batch for rank in ranks for batch in rank[epoch]) == list(range(ROWS))
    assert all(rows_of(rank[0]) != rows_of(rank[1]) for rank in ranks)


def test_columns_become_tensors_or_lists(fx):
    columns = {
        "number": pa.array([1, 2], pa.uint64()),
        "hole": [1.5, None],
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(torch.ones(2, 3, 4).numpy()),
        "tokens": [[1], None],
        "text": ["a", None],
    }
    fx.upload("kinds", columns)
    [batch] = dataset_of(fx.exchange("FROM kinds ORDER BY number", into=1), shuffle=False)
    assert batch["number"].dtype == torch.int64 and batch["hole"].isnan().tolist() == [False, True]
    assert batch["vector"].tolist() == [[1, 2], [3, 4]] and batch["text"] == ["a", None]
    assert batch["image"].shape == (2, 3, 4) and batch["tokens"] == [torch.tensor([1]), None]

    holes = fx.exchange("SELECT NULL::int AS hole", into=1)
    with pytest.raises(ValueError, match="'hole' cannot become a tensor: it has NULLs"):
        list(dataset_of(holes))
    assert list(dataset_of(holes, transform=pa.RecordBatch.to_pylist)) == [[{"hole": None}]]


def test_shards_must_be_retained_or_spooled(fx, tmp_path):
    with pytest.raises(flightx.Error, match="retain"):
        dataset_of(fx.exchange("FROM range(3)", into=1, retain=False))
    (tmp_path / "t.csv").write_text("value\n1\n2\n3\n")
    with flightx.start(tmp_path, spool=tmp_path / ".spool", settings={"retry": "task"}) as spooling:
        assert rows_of(listed(dataset_of(spooling.exchange("FROM t", into=2)))) == [1, 2, 3]
