import random

from infer.engine.core.scores import Score, Scores
from infer.jobs.checkpoint import score_log
from infer.jobs.checkpoint.score_log import ScoreLog


def test_logs_that_share_the_file_each_act_as_a_list():
    rng = random.Random(0)
    logs = [(ScoreLog(), [], top) for top in (0, 3, 20, 20)]
    for _ in range(300):
        log, expected, top = rng.choice(logs)
        if rng.random() < 0.3:
            log.truncate(count := rng.randrange(len(expected) + 2))
            del expected[count:]
        else:
            new = [Score.of(-rng.random(), [(7, -1.5)] * top) for _ in range(rng.choice([0, 1, 30, 512]))]
            log.extend(Scores.of(new))
            expected += new
        start = rng.randint(0, len(expected))
        assert [each for batch in log.batches(start, len(log)) for each in batch] == expected[start:]


def test_only_a_page_is_in_memory_and_a_finished_answers_pages_are_used_again(monkeypatch):
    monkeypatch.setattr(score_log, "_PAGES", pages := score_log._PageFile())
    scores = Scores.of([Score.of(-1, [(7, -1.5)] * 20)] * 1000)
    for _ in range(3):
        log = ScoreLog()
        log.extend(scores)
        assert len(log._tail) < score_log.PAGE
        del log
    assert len(pages.free) == len(scores.data) // score_log.PAGE
