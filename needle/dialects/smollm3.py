"""SmolLM3: Qwen's call format, with the system prompt from the model's own chat template."""

from needle.dialects.base import END
from needle.dialects.markers import Piece, split_markers
from needle.dialects.qwen import Qwen, render_outcomes
from needle.dialects.templated import Templated
from needle.messages import Query, Results


class SmolLM3(Templated, Qwen):
    name = "smollm3"

    @staticmethod
    def fits(template: str) -> bool:
        return "xml_tools" in template and "<args-json-object>" in template

    def resolve_thinking(self, system: str | None, requested: bool) -> bool:
        return "/no_think" not in (system or "") and (requested or "/think" in (system or ""))

    def results(self, results: Results, query: Query) -> list[Piece]:
        """Tag each result. The model takes a bare one for the user's text, and echoes it."""
        pieces: list[Piece] = []
        for outcome in results.outcomes:
            pieces += [END, "\n"] if pieces else []
            pieces += [*self.user, *render_outcomes(self, Results((outcome,)))]
        return [*pieces, *split_markers(self.after_query, self.markers)]
