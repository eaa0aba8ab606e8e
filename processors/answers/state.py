"""All that a run remembers of its samples."""

from operator import itemgetter

from msgspec import Struct, field

from rollwatch.processors.answers.changes import MOST_CHANGES, Change, changes_in
from rollwatch.processors.answers.course import Course
from rollwatch.processors.answers.features import script_of, tags_in
from rollwatch.processors.answers.grading import task_reward
from rollwatch.processors.answers.prompts import Prompts
from rollwatch.processors.events import Rollout, Rollouts

_MOST_REQUESTS = 32
_PROMPTS_STUDIED = 256
_OPENING_SAMPLES = 48
_BARE_CHARS = 12
_BARE_SHARE = 0.1  # of the opening's answers; a model that was asked to reason is hardly ever right in one word
_SUDDEN_SHARE = 0.9


class Answers(Struct):
    training: Course = field(default_factory=Course)
    validation: Course = field(default_factory=Course)
    prompts: Prompts = field(default_factory=Prompts)
    samples: int = 0  # all that were read
    validation_samples: int = 0
    kept: int = 0
    requests: list[str] = []  # the tags that the prompts name, and the scripts that they are written in
    prompts_studied: int = 0
    paid_bare_answers: int = 0  # in the opening
    has_restarted: bool = False
    after_a_pause: bool = False
    known_changes: list[Change] | None = None  # until a course moves on, since finding them takes milliseconds

    @property
    def asks_for_a_word(self) -> bool:
        """Whether answers of one word were being paid from the start."""
        return self.paid_bare_answers >= max(_BARE_SHARE * min(self.samples, _OPENING_SAMPLES), 1)

    def courses(self) -> list[Course]:
        return [one for one in (self.training, self.validation) if one.slices]

    def changes(self) -> list[Change]:
        """Return the most telling first."""
        if self.known_changes is None:
            found = [
                one for course in self.courses() for one in changes_in(course, is_validation=course is self.validation)
            ]
            self.known_changes = [change for _, change in sorted(found, key=itemgetter(0), reverse=True)[:MOST_CHANGES]]
        return self.known_changes

    def add(self, batch: Rollouts) -> bool:
        """Take one step's samples, and return whether there is something new to judge."""
        if self.has_restarted:
            self.has_restarted, self.known_changes = False, None
            self.training.rewind(batch.step)
            self.validation.rewind(batch.step)
        typical = [one for one in batch.kept if not one.is_extreme]
        for one in typical:
            self._study(one)
        course = self.validation if batch.is_validation else self.training
        if batch.follows_a_pause:
            course.waiting, self.after_a_pause = [], True
        is_new = course.add(typical, batch.step, self.samples + 1)
        self.known_changes = None if is_new else self.known_changes
        if is_new and self.after_a_pause:
            self.after_a_pause = False
            _forget_another_launch(course)
        self.samples, self.kept = self.samples + batch.count, self.kept + len(batch.kept)
        if batch.is_validation:
            self.validation_samples += batch.count
        else:
            self.prompts.add(batch.groups)
        return is_new

    def _study(self, rollout: Rollout) -> None:
        is_bare = len(rollout.text) <= _BARE_CHARS and len(rollout.text.split()) == 1
        if self.samples < _OPENING_SAMPLES and is_bare:
            self.paid_bare_answers += (task_reward(rollout.reward, rollout.components) or 0) > 0
        if rollout.prompt and self.prompts_studied < _PROMPTS_STUDIED:
            self.prompts_studied += 1
            asked = *sorted(tags_in(rollout.prompt)), script_of(rollout.prompt)
            self.requests = list(dict.fromkeys([*self.requests, *asked]))[:_MOST_REQUESTS]


def _forget_another_launch(course: Course) -> None:
    """Begin afresh if a form came or went all at once during a pause, as when two launches append to one file."""
    if len(course.slices) > 1:
        before, after = course.slices[-2:]
        gaps = (
            before.count(one) / before.samples - after.count(one) / after.samples for one in before.forms | after.forms
        )
        if max(map(abs, gaps), default=0) >= _SUDDEN_SHARE:
            course.slices = [after]
