import io
import tarfile

import numpy as np
import pytest
import torch
import torch_geometric
import webdataset
from torchdata.stateful_dataloader import StatefulDataLoader

from examples import Numbers, Stream, error_of, numbers_in, warned
from safeloader import SampleError, safe_collate, scan, wrap


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", ["wrap", "safe_collate"])
def test_a_stateful_loader_resumes_with_the_checks_on(stream, how, workers):
    def make():
        torch.manual_seed(3)
        dataset = Numbers(40, odd=[2, 33])
        options = {"num_workers": workers, "shuffle": not stream}
        collate = safe_collate(on_error="drop") if how == "safe_collate" else None
        loader = StatefulDataLoader(Stream(dataset) if stream else dataset, 4, collate_fn=collate, **options)
        return wrap(loader, on_error="drop") if how == "wrap" else loader

    with warned():
        whole = numbers_in(make())
        batches = iter(interrupted := make())
        start = numbers_in(next(batches) for _ in range(3))
        state = interrupted.state_dict()
        resumed = make()
        resumed.load_state_dict(state)
        assert start + numbers_in(resumed) == whole
    assert sorted(number for batch in whole for number in batch) == sorted(set(range(40)) - {2, 33})


def test_a_stateful_loader_names_a_dead_worker():
    with pytest.raises(SampleError, match="sample 9 was loading"):
        list(wrap(StatefulDataLoader(Numbers(crash=[9]), 4, num_workers=2)))


def graphs(odd=None):
    edges = torch.tensor([[0], [1]])
    return [torch_geometric.data.Data(torch.rand(2 + i, 5 if i == odd else 4), edges) for i in range(12)]


@pytest.mark.parametrize("schema", [None, {"x": "N×4", "edge_index": "int[2, E]"}])
def test_pyg(schema, workers):
    good = graphs()
    loader = torch_geometric.loader.DataLoader(good, 4, num_workers=workers)
    expected = [batch.x for batch in loader]
    assert all(torch.equal(batch.x, x) for batch, x in zip(wrap(loader, schema=schema), expected, strict=True))
    with pytest.raises(SampleError) as caught:
        list(wrap(torch_geometric.loader.DataLoader(graphs(odd=6), 4, num_workers=workers), schema=schema))
    assert caught.value.index == 6


def test_a_scan_reads_graphs_of_several_node_types_and_leaves_them_alone():
    made = [torch_geometric.data.HeteroData(y=torch.zeros(1), paper={"x": torch.rand(3, 4)}) for _ in range(12)]
    made[7]["paper"].x[0, 0] = float("nan")
    report = scan(torch_geometric.loader.DataLoader(made, 4), num_workers=0, progress=False)
    assert [(finding.check, finding.index) for finding in report.findings] == [("non-finite", 7)]
    assert [graph.node_types for graph in made] == [["paper"]] * 12


def shards(folder, bad):
    for shard in range(2):
        with tarfile.open(folder / f"shard{shard}.tar", "w") as archive:
            for number in range(8 * shard, 8 * shard + 8):
                np.save(file := io.BytesIO(), np.zeros(3))
                data = bad if number == 13 else file.getvalue()
                member = tarfile.TarInfo(f"clip{number}.npy")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return webdataset.WebDataset(str(folder / "shard{0..1}.tar"), shardshuffle=False).decode()


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("bad", [b"damaged", saved(np.zeros(5))], ids=["unreadable", "odd"])
@pytest.mark.parametrize("as_tuples", [False, True])
def test_webdataset_names_shard_and_key(bad, as_tuples, tmp_path, workers):
    dataset = shards(tmp_path, bad)
    finding = error_of(dataset.to_tuple("npy") if as_tuples else dataset, num_workers=workers).finding
    if as_tuples and bad != b"damaged":
        assert finding.file is None  # a tuple does not carry its shard, and nothing has raised
    else:
        assert (finding.file, finding.member) == (str(tmp_path / "shard1.tar"), "clip13")


def test_a_web_loader(tmp_path):
    loader = wrap(webdataset.WebLoader(shards(tmp_path, saved(np.zeros(5))), batch_size=4), on_error="drop")
    with warned():
        assert sum(len(batch["npy"]) for batch in loader) == 15
    assert loader.findings[0].member == "clip13"


@pytest.mark.parametrize(("per_worker", "workers"), [(True, 0), (False, 0), (False, 1)])
def test_a_node_loader_can_be_wrapped(per_worker, workers):
    from torch_geometric import data, loader, sampler

    class Seeds(sampler.BaseSampler):
        edge_permutation = sample_from_edges = None

        def sample_from_nodes(self, index, **_):
            none = torch.zeros(0, dtype=torch.long)
            return sampler.SamplerOutput(index.node, none, none, none, metadata=(index.input_id, index.time))

    graph = data.Data(x=torch.rand(8, 4), edge_index=torch.tensor([[0, 1], [1, 2]]))
    nodes = wrap(loader.NodeLoader(graph, Seeds(), batch_size=4, filter_per_worker=per_worker, num_workers=workers))
    assert torch.equal(torch.cat([batch.x for batch in nodes]), graph.x)
    assert nodes.indices == [4, 5, 6, 7]


class Resumable(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 80:
            self.at += 1
            yield torch.tensor([99 if self.at == 58 else 1])
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


ROWS = [torch.tensor([99 if index == 57 else 1]) for index in range(80)]


@pytest.mark.parametrize("dataset", [Resumable, lambda: Stream(ROWS), lambda: ROWS])
def test_a_bad_sample_has_one_address_before_and_after_a_resume(dataset, workers):
    def make():
        loader = StatefulDataLoader(dataset(), 8, num_workers=workers)
        return wrap(loader, schema="int[1] in 0..49", on_error="replace", ignore="duplicate-stream")

    first, resumed = make(), make()
    with warned():
        list(first)
        batches = iter(first)
        [next(batches) for _ in range(5)]
        resumed.load_state_dict(first.state_dict())
        list(batches), list(resumed)
    places = [[(f.epoch, f.batch, f.worker, f.index, f.position) for f in each.findings] for each in (first, resumed)]
    assert places[1] == [place for place in places[0] if place[0] == 1] != []
