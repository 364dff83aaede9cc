"""The policy's decision about one call."""

from typing import Literal, NamedTuple

from needle.agent.policy.reasons import Reason
from needle.messages import Call, Confirmation, Outcome


class Decision(NamedTuple):
    """What to do with `call`, which has its final confidence.

    Attributes:
        action: "ask" runs the call once it is approved. "withhold" reports it in `withheld_calls`,
            and "fail" gives it an error as its result.
        reason: Why the action is not "run".
        needs_user: See `Outcome`, which also describes `is_low_confidence` and `confirmation`.
    """

    action: Literal["run", "ask", "withhold", "fail"]
    call: Call
    reason: Reason | None = None
    needs_user: bool = False
    is_low_confidence: bool = False
    confirmation: Confirmation = "none"

    @property
    def is_rejection(self) -> bool:
        return self.action in ("withhold", "fail")

    def to_outcome(self) -> Outcome:
        """Return the outcome of a rejected call."""
        assert self.reason and self.is_rejection
        message = self.reason.format_for_model()
        if self.action == "fail":
            return Outcome.from_error(self.call, self.reason.cause.value.failure_status, message)
        return Outcome(
            self.call,
            "withheld",
            {"error": message},
            message,
            needs_user=self.needs_user,
            is_low_confidence=self.is_low_confidence,
            explanation=self.reason.format_for_people(),
            confirmation=self.confirmation,
        )
