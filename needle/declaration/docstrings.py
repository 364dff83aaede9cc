"""Parsing the descriptions of a tool and its parameters from a docstring."""

import inspect
import re

lazy import griffe


def parse_docstring(text: str | None) -> tuple[str, dict[str, str]]:
    """Return the main text of a docstring, and the description of each parameter by name.

    The docstring may be in Google, NumPy or Sphinx style.
    """
    text = inspect.cleandoc(text or "")
    if "\n" not in text:
        return text, {}  # This avoids the slow import of griffe.

    # The parsers require a summary line, and a blank line before each Google heading.
    text = re.sub(r"(?<=\S)\n(?=(Args|Arguments|Parameters|Returns|Raises):\n)", "\n\n", text)
    docstring = griffe.Docstring(f"-\n\n{text}\n")
    candidates = []
    for parse in griffe.parse_google, griffe.parse_numpy, griffe.parse_sphinx:
        paragraphs: list[str] = []
        descriptions: dict[str, str] = {}
        for section in parse(docstring, warnings=False):
            if isinstance(section, griffe.DocstringSectionText):
                paragraphs.append(section.value)
            elif section.kind.value in ("parameters", "other parameters"):
                descriptions |= {
                    parameter.name: " ".join(parameter.description.split())
                    for parameter in section.value
                }
            elif isinstance(section, griffe.DocstringSectionAdmonition):
                paragraphs.append(f"{section.title}: {section.value.description}")
        candidates.append(("\n\n".join(paragraphs).removeprefix("-").strip(), descriptions))
    # The matching style finds the most parameters, and leaves the least text unparsed.
    return max(candidates, key=lambda candidate: (len(candidate[1]), -len(candidate[0])))
