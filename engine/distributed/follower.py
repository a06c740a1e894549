"""The program that every rank but the first runs: `python -m infer.engine.distributed.follower RANK SOCKET PARENT`."""

import faulthandler
import os
import sys
import traceback
from multiprocessing.connection import Connection

from infer.engine.core import machine
from infer.engine.core.errors import Refusal


def main() -> None:
    rank, descriptor, parent = map(int, sys.argv[1:])
    machine.die_with(parent)  # it also inherits the leader's deafness to the signals that stop a job
    faulthandler.enable()
    line = Connection(descriptor)
    from infer.engine.distributed.rank import Rank

    try:
        own = Rank(rank, line.recv(), lambda done, total: None)
        line.send(own.loaded)
        runner = own.new_runner(line.recv())
        line.send(None)
    except Refusal as refusal:
        line.send(refusal)
        line.recv()  # the leader passes it on, and then ends this process
        return
    while True:
        own.follow(line.recv(), runner)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # an orderly exit could wait for the other ranks
