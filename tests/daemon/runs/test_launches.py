import pytest

from rollwatch.daemon.runs.grouping import group_logs, name_groups
from rollwatch.daemon.runs.launches import Log, launches_of
from rollwatch.daemon.sources.stream_id import StreamId


@pytest.mark.parametrize(
    "names",
    [
        "slurm-123.out slurm-123.err",
        "job.o4711 job.e4711",
        "train.log train.err",
        "exp/stdout.log exp/stderr.log",
        "grpo_out.txt grpo_err.txt",
        "out/123.out err/123.err",
        "train_rank0.log train_rank1.log train_rank2.log",
        "train.log train.rank1.log",
        "rank_0/train.log rank_1/train.log",
        "job-node0.out job-node1.out job-node0.err job-node1.err",
        "77_0_log.out 77_1_log.out 77_0_log.err",
        "x/attempt_0/0/stdout.log x/attempt_0/1/stdout.log x/attempt_0/1/stderr.log",
    ],
)
def test_these_are_one_launch(names):
    assert len(launches_of(Log(StreamId(f"/runs/{name}"), name) for name in names.split())) == 1


@pytest.mark.parametrize(
    "names",
    [
        "slurm-123.out slurm-124.out",
        "slurm-123_0.out slurm-123_1.out",
        "slurm-123.out slurm-124.err",
        "seed0.log seed1.log",
        "train_rank0.log train_rank16.log",
        "grpo-node01.out grpo-node02.out",
        "lora_rank8.log lora_rank16.log",
        "rank8/train.log rank16/train.log",
        "lora_rank0.log lora_rank8.log",
        "a/train.log b/train.log",
        "a/job.out b/job.err",
    ],
)
def test_these_could_be_a_sweep(names):
    assert len(launches_of(Log(StreamId(f"/runs/{name}"), name) for name in names.split())) == 2


def test_a_pair_of_logs_whose_names_share_nothing_is_named_all_the_same():
    streams = [StreamId("/job.o12"), StreamId("/.out"), StreamId("/.err")]
    groups = group_logs(Log(stream, stream.path) for stream in streams)
    assert sorted(name_groups(groups, dict.fromkeys(streams, 0))) == ["job", "run"]
