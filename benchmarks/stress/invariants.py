"""The invariants of a session's history."""


def check_outcomes(history):
    """Return the tool messages, after checking that each call has one, in call order."""
    pending_ids, outcomes = [], []
    for message in history:
        if message["role"] == "tool":
            assert message["id"] == pending_ids.pop(0), "an outcome is out of order"
            outcomes.append(message)
        else:
            assert not pending_ids, "a call has no outcome"
            pending_ids = [call["id"] for call in message.get("calls", ())]
    assert not pending_ids, "a call has no outcome"
    return outcomes
