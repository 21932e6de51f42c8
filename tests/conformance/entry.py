"""One entry in one dtype: how its samples are run, and how their outcomes add up."""

import collections
import random
from typing import NamedTuple

from tests.conformance import trial
from tests.conformance.trial import INVALID, NATIVE, REFUSED, UNCAPTURABLE, WRONG, Outcome

_DETAILS = 8


class Job(NamedTuple):
    name: str
    dtype: str
    limit: int | None = None  # on the number of samples, which are then chosen at random
    seed: int = 0
    dynamic: bool = False  # whether sizes are compiled as symbols


class Step(NamedTuple):
    """What a worker reports after each sample."""

    outcome: Outcome
    sample: str = ""
    exported: bool | None = None  # None if torch.export was not tried


def run(job, samples, done):
    """Yields a Step for each sample after the first `done`."""
    numbers = range(len(samples))
    if job.limit is not None and job.limit < len(samples):
        numbers = sorted(random.Random(f"{job._replace(dynamic=False)}").sample(numbers, job.limit))
    # Export is slow, so it is tried on one native sample, and on refusals until it takes one.
    undecided = {NATIVE, REFUSED} if job.limit is None else set()
    for number in numbers[done:]:
        sample = samples[number]
        outcome = trial.judge(job.name, job.dtype, sample, job.dynamic)
        exported = trial.is_capturable(sample) if outcome.status in undecided else None
        if exported or outcome.status == NATIVE:
            undecided -= {NATIVE, outcome.status}
        yield Step(outcome, f"#{number} ({sample})" if outcome.reason else "", exported)


def summarize(job, steps):
    """The record that is stored. An entry has the status of its worst sample."""
    by_status = collections.defaultdict(list)
    for step in steps:
        by_status[step.outcome.status].append(step)
    status = next((each for each in (WRONG, REFUSED, NATIVE) if by_status[each]), INVALID)
    deciding = by_status[status]
    tried = [step.exported for step in deciding if step.exported is not None]
    capturable = any(tried) or not tried
    reasons = collections.Counter(step.outcome.reason for step in deciding if step.outcome.reason)
    examples = {step.outcome.reason: step.sample for step in reversed(deciding)}
    return {
        **job._asdict(),
        "status": UNCAPTURABLE if status == REFUSED and not capturable else status,
        "capturable": capturable,
        "samples": {each: len(found) for each, found in by_status.items() if found},
        "reasons": [[reason, examples[reason]] for reason, _ in reasons.most_common(_DETAILS)],
    }
