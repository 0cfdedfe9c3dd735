"""The manual's coverage page, from the verdicts."""

import platform
import re
from collections import Counter
from importlib.metadata import version

from tests.conformance import suites
from tests.conformance.compare import ERROR_RATIO
from tests.conformance.core_aten import WITHOUT_RULE, core_ops
from tests.conformance.expected import CAUSES
from tests.conformance.judge import FAILURES
from tests.conformance.suites import SUITES

_METHOD = f"""\
## Method

- An entry passes only if all its samples do. The table gives the cap on samples, which are spread
  evenly over the entry's list. In float32, {suites.NONCONTIGUOUS_SAMPLES} of them run again on \
non-contiguous inputs.
  An optimizer takes three steps in each setting, and again with `foreach=True`. `error_inputs`
  samples with `out=` are left out.
- Ops and modules are compiled with `fullgraph=True`. Results, and inputs after the call, must have
  eager's dtypes, shapes, strides and values; gradients its dtypes, shapes and values.
- Floats are compared at `torch.testing`'s tolerances, float32 and complex64 at `rtol=1.3e-5`,
  `atol=1.5e-5`. An element beyond that passes if it is no further from the float64 result than
  {ERROR_RATIO} times eager's largest error, plus the tolerance.
- Random entries must give eager's values under `random="eager"`, and eager's dtypes, shapes and
  strides by default. In half precision and bool, the indices of `topk`, `kthvalue`, `mode` and
  unstable sorts are compared by the elements that they point to.
- A sample that fails is tried with `backend="aot_eager"`. If that fails as well, the entry is
  *excluded* from the count, unless dynaxla's value is wrong and aot_eager's is not.
- An `error_inputs` sample must raise eager's type of error, or else behave as under aot_eager.
- Under `dynamic=True`, samples run padded, with NaN and wild indices in the padding, and again
  with their longest axes one shorter where eager accepts that.
- Under `export`, the samples become one bundle, which is then called. Its results are contiguous,
  so strides are not compared. What needs ATen, or what `torch.export` refuses, is excluded.
- *On the device*, the samples are moved to [`dynaxla.device("cpu")`](resident.md) and run without
  `torch.compile`; sparse ones are left out, and random values are not compared. *Padded* takes
  every size and number for one that changes. An error there may have another type than eager's.
- *Wholly on XLA* means that `stats().fallback_ops` stayed empty. An entry that only makes a view,
  or that Dynamo folds away, counts too.

## Running the sweep

The sweep keeps its verdicts in `.conformance/` and resumes where it stopped. It exits with 0 if
only the entries in `tests/conformance/expected.py` fail, and with 1 if one of those stops failing.

| `make conformance ARGS=...` | runs |
| --- | --- |
| (none) | every entry without a verdict at the full number of samples, on all cores |
| `"--samples 2"` | a quick look |
| `"--fresh"` | everything again |
| `"float32 gradients"` | these suites only |
| `"-e 'fft.*'"` | these entries again |
| `"--retry failed --retry aten"` | also the entries that failed or fell back |
| `"--device cuda"` | on another device, without writing this page |
"""


def _share(part, whole):
    return f"{part} ({100 * part / whole:.1f}%)" if whole else "0"


def _row(name, verdicts):
    suite, counts = SUITES[name], Counter(verdict.status for verdict in verdicts.values())
    if not verdicts:
        return f"| {suite.title} | not run | | | | | | |"
    right = counts["xla"] + counts["aten"]
    counted = right + sum(counts[status] for status in FAILURES)
    total = len(suite.entries)
    title = suite.title + (f" (only {len(verdicts)} of {total} run)" * (len(verdicts) < total))
    on_xla = "" if name.endswith("errors") else _share(counts["xla"], counted)
    cap = min(verdict.cap for verdict in verdicts.values())
    cells = [title, cap, counted, _share(right, counted), on_xla]
    cells += [counts["wrong"], counted - right - counts["wrong"], counts["excluded"]]
    return f"| {' | '.join(map(str, cells))} |"


def summary(verdicts):
    header = (
        "| suite | samples | entries | match | wholly on XLA | wrong | other failure | excluded |"
    )
    return "\n".join([header, "| --- " * 8 + "|", *(_row(*item) for item in verdicts.items())])


def _with_status(verdicts, statuses):
    for suite, entries in verdicts.items():
        for entry, verdict in sorted(entries.items()):
            if verdict.status in statuses:
                yield suite, entry, verdict


def _brief(detail):
    return re.sub(r" at /\S+", "", detail)[:110].replace("|", "/")


def _failures(verdicts):
    rows = [
        f"| `{entry}` | {suite} | {verdict.status} | {_brief(verdict.detail)} "
        f"| {CAUSES.get((suite, entry), 'Not yet known.')} |"
        for suite, entry, verdict in _with_status(verdicts, FAILURES)
    ]
    failed = {(suite, entry) for suite, entry, _ in _with_status(verdicts, FAILURES)}
    rows += [
        f"| `{entry}` | {suite} | expected | In a sample that this sweep left out. | {cause} |"
        for (suite, entry), cause in CAUSES.items()
        if (suite, entry) not in failed
    ]
    header = ["| entry | suite | kind | detail | cause |", "| --- | --- | --- | --- | --- |"]
    return "\n".join(header + rows) if rows else "None."


def _fallbacks(verdicts):
    where = {}
    for suite, _, verdict in _with_status(verdicts, ["aten"]):
        for name in verdict.fallbacks if not suite.endswith("errors") else ():
            where.setdefault(name.removeprefix("aten.").split(".")[0], {})[suite] = None
    groups = {}
    for name, found in sorted(where.items()):
        groups.setdefault("float32" if "float32" in found else next(iter(found)), []).append(name)
    rows = [
        f"| {suite} | {', '.join(f'`{name}`' for name in groups[suite])} |"
        for suite in SUITES
        if suite in groups
    ]
    return "\n".join(["| first seen in | ops |", "| --- | --- |", *rows])


def render(verdicts):
    excluded = sorted(
        {entry for _, entry, _ in _with_status({"": verdicts["float32"]}, ["excluded"])}
    )
    without_rule = "\n".join(f"| `{name}` | {reason} |" for name, reason in WITHOUT_RULE.items())
    return f"""\
# Operator coverage

PyTorch's own test databases, run through dynaxla and compared with eager. `make conformance`
writes this page. Measured on an {platform.machine()} CPU with torch {version("torch")} and \
jaxlib {version("jaxlib")}.

{summary(verdicts)}

## Failures

{_failures(verdicts)}

## Ops that ran in ATen

These gave eager's results, in ATen for at least one sample. `dynaxla.explain` gives the reason for
a particular call.

{_fallbacks(verdicts)}

## Core ATen

Of the {len(core_ops())} overloads tagged Core ATen, all but these have a rule or a decomposition, \
or are size
queries and scalar reads that the host answers.

| op | reason |
| --- | --- |
{without_rule}

## Excluded in float32

aot_eager fails or differs from eager on these under `fullgraph=True`:
{", ".join(f"`{name}`" for name in excluded)}.

{_METHOD}"""
