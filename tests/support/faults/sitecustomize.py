"""Makes an engine's process misbehave as $ENGINE_FAULTS says. Python imports it from PYTHONPATH as it starts.

delay: seconds added to each step             crash_on, hang_on: a token that does so when it is computed
oom_above: the most tokens in a step          broken_once: a file whose existence breaks every step
load_delay: seconds added to loading          trace: a file that gets each step's count of samples
"""

import json
import os
import sys
import time


def install(faults):
    from infer.engine.loading import ModelLoader

    load = ModelLoader.__call__

    def load_faulty(self, progress):
        time.sleep(faults.get("load_delay", 0))
        runner, loaded = load(self, progress)
        model = getattr(runner, "_runner", runner)._model  # a leader of ranks wraps the runner
        hidden, forward = model.hidden, runner.forward

        def faulty_logits(step, cache):
            time.sleep(faults.get("delay", 0))
            tokens = step.tokens.tolist()
            if faults.get("crash_on") in tokens:
                os.abort()
            if os.path.exists(faults.get("broken_once", "")):
                raise RuntimeError("the device has fallen off the bus")
            while faults.get("hang_on") in tokens:
                time.sleep(1)
            if len(tokens) > faults.get("oom_above", len(tokens)):
                step.tokens.new_empty(2**50)
            return hidden(step, cache)

        def traced_forward(step):
            with open(faults["trace"], "a") as trace:
                print(len(step.sampled), file=trace)
            forward(step)

        model.hidden = faulty_logits
        if "trace" in faults:
            runner.forward = traced_forward
        return runner, loaded

    ModelLoader.__call__ = load_faulty


if "infer.jobs.workers.serve:run_engine" in sys.orig_argv:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    install(json.loads(os.environ["ENGINE_FAULTS"]))
