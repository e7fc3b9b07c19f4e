"""Going through every case of a list in parallel, and collecting all that is wrong."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from tqdm import tqdm

from segloader._core.checks import Finding
from segloader._core.process import usable_cores
from segloader.cache.entry_file import Record
from segloader.cache.fetching import Fetcher
from segloader.cases.case import Case, label_files
from segloader.cases.case_list import CaseList
from segloader.decoding.comparison import compared
from segloader.decoding.statistics import Summary
from segloader.errors import DataError

Check = Callable[[Case, Summary], str | None]
MAX_THREADS = 8  # each holds a whole case in memory


@dataclass
class Findings:
    """By position in the list: the records of readable cases, and the problems of bad ones."""

    listed: CaseList
    records: dict[int, Record] = field(default_factory=dict)
    problems: dict[int, list[str]] = field(default_factory=dict)
    remarks: dict[int, list[str]] = field(default_factory=dict)  # doubts from comparing cases
    cause: BaseException | None = None

    def add(self, index: int, problem: str) -> None:
        self.problems.setdefault(index, []).append(problem)

    def errors(self) -> list[Finding]:
        """One finding for each bad row or case."""
        cases = self.listed.cases
        found = [(cases[i].id, "\n".join(self.problems[i])) for i in sorted(self.problems)]
        return self.listed.bad_rows + found

    def doubts(self) -> list[Finding]:
        """One finding for each doubtful case."""
        return [
            (self.listed.cases[index].id, "\n".join(doubts))
            for index in sorted(self.records)
            if (doubts := self.doubts_of(index))
        ]

    def doubts_of(self, index: int) -> list[str]:
        return [*self.records[index].doubts, *self.remarks.get(index, ())]


def check_cases(
    listed: CaseList,
    fetcher: Fetcher,
    *,
    require_labels: bool,
    check: Check | None,
    keep: bool = True,
) -> Findings:
    found = Findings(listed)
    for index, problem in listed.duplicates().items():
        found.add(index, problem)
    _fetch(found, fetcher, keep)
    counts = Counter(found.records[i].summary.channels for i in sorted(found.records))
    usual = counts.most_common(1)[0][0] if counts else 0
    for index, case in enumerate(listed.cases):
        if require_labels and not label_files(case):
            found.add(
                index,
                f"{case.images[0]} has no label. List one in a column named label, or name "
                "the column with read_cases(..., label=). In a folder, put labels in labels/, or "
                "end their names with _seg.",
            )
        if (record := found.records.get(index)) is None:
            continue
        if (channels := record.summary.channels) != usual:
            found.add(
                index,
                f"{' + '.join(map(str, case.images))} has {channels} channel{'s' * (channels > 1)}"
                f", but other cases have {usual}. Give every case the same channels.",
            )
        if check and not record.summary.unresolved and (remark := check(case, record.summary)):
            found.add(index, remark)
    summaries = {index: found.records[index].summary for index in sorted(found.records)}
    for about, text, is_error in compared(listed.cases, summaries, fetcher._recipe):
        if about is None:
            listed.doubts.append(text)
        else:
            (found.problems if is_error else found.remarks).setdefault(about, []).append(text)
    return found


def _fetch(found: Findings, fetcher: Fetcher, keep: bool) -> None:
    cold = []
    for index in range(len(found.listed.cases)):
        try:
            if (record := fetcher.find(index)) is None:
                cold.append(index)
            else:
                found.records[index] = record
        except DataError as error:
            found.add(index, str(error))
    if not cold:
        return
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS), "segloader-decode")
    try:
        jobs = {pool.submit(fetcher.make, index, keep=keep): index for index in cold}
        title = f"Reading {os.path.basename(found.listed.name or 'cases')}"
        for job in tqdm(as_completed(jobs), title, len(jobs), leave=False, unit="case", delay=1):
            try:
                found.records[jobs[job]] = job.result()
            except DataError as error:
                found.add(jobs[job], str(error))
                found.cause = found.cause or error.__cause__
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the queue
    fetcher.settle()
