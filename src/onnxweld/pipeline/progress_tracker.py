"""Converts the stages of a job into updates for the user's `progress` callback."""

from onnxweld.progress import Progress, Stage

type _Step = dict[Stage, int]  # its stages in order, each with its typical relative duration

_READ: _Step = {Stage.READ: 1}
_EXPORT: _Step = {Stage.LOAD_CHECKPOINT: 8, Stage.RUN_PYTORCH: 2, Stage.EXPORT_TORCHSCRIPT: 8, Stage.CHECK_EXPORT: 4}
_REWRITE: _Step = {Stage.REWRITE: 4}
_VERIFY: _Step = {Stage.VERIFY: 10}
_QUANTIZE: _Step = {
    Stage.QUANTIZE: 1,
    Stage.RUN_SAMPLES: 8,
    Stage.CALIBRATE: 12,
    Stage.QUANTIZE_WEIGHTS: 12,
    Stage.MEASURE_ERROR: 6,
    Stage.MEASURE_SENSITIVITY: 12,
}
_TIME: _Step = {Stage.TIME: 4}
_WRITE: _Step = {Stage.WRITE: 2}
_TOTAL = 1000


class ProgressTracker:
    """A `ProgressListener` that calls `progress` with the steps of each stage.

    After `set_plan`, it numbers the stage, as in "3/6 Checking", and counts thousandths of the whole job.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._steps: list[_Step] = []
        self._stage, self._step_index, self._elapsed = Stage.READ, 0, 0.0

    def set_plan(self, *, exports: bool, component_count: int, verifies: bool, quantizes: bool) -> None:
        prepare, build = [_REWRITE, *[_VERIFY] * verifies], [*[_QUANTIZE] * quantizes, *[_TIME] * verifies]
        self._steps = [_READ, *[_EXPORT] * exports, *prepare * component_count, *build * component_count, _WRITE]

    def update(self, stage: Stage | None, completed: int, total: int) -> None:
        stage = self._stage = stage or self._stage
        steps = self._steps
        if not steps:
            self._progress(stage.value, completed, total)
            return
        # A stage that belongs to no later step leaves the position unchanged.
        later_indices = (index for index in range(self._step_index, len(steps)) if stage in steps[index])
        self._step_index = next(later_indices, self._step_index)
        if stage in (step := steps[self._step_index]):
            start = sum(sum(earlier.values()) for earlier in steps[: self._step_index])
            start += sum(list(step.values())[: list(step).index(stage)])
            self._elapsed = max(self._elapsed, start + step[stage] * (completed / total if total else 0))
        duration = sum(sum(step.values()) for step in steps)
        label = f"{self._step_index + 1}/{len(steps)} {stage.value}"
        self._progress(label, int(_TOTAL * self._elapsed / duration), _TOTAL)
