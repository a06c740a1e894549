"""The file through which the ranks find each other."""

import gc
import os
import tempfile
from unittest.mock import patch

import torch
from torch import distributed

from infer.engine.distributed.parallel_decoder import Group


def test_an_ended_group_leaves_alone_the_file_that_has_taken_its_descriptor(tmp_path):
    with patch.dict(os.environ), tempfile.TemporaryFile() as meeting, (tmp_path / "other").open("w+b") as other:
        Group(0, 1).join(f"/proc/self/fd/{meeting.fileno()}", torch.device("cpu"))
        os.dup2(other.fileno(), meeting.fileno())
        distributed.destroy_process_group()
        gc.collect()
    assert (tmp_path / "other").read_bytes() == b""
