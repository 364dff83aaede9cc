"""Extracting the main text of an HTML page. This runs in a worker process.

resiliparse selects the main content and drops the markup. Where markup carries meaning, the tree
is first rewritten so that the text keeps it.
"""

import re
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree, NodeType

# A selector, and the text that goes before and after each element that it matches.
_AFFIXES = (
    ("del, s, strike, [style*='line-through']", " [struck out: ", "] "),
    ("q", "\u201c", "\u201d"),
    ("rt", "(", ")"),
    ("msqrt", "\u221a(", ")"),
    ("mfrac > :first-child", "(", ")/"),
    ("mfrac > :last-child", "(", ")"),
    ("msup > :last-child, msubsup > :last-child", "^(", ")"),
    ("msub > :last-child, msubsup > :nth-child(2)", "_(", ")"),
    ("button, label, option, mtd, svg text, .sr-only, .visually-hidden", " ", " "),
    ("[style*='display:block'], [style*='display: block']", " ", " "),
)
# Blocks that resiliparse would join to their neighbours.
_JOINED_BLOCKS = (
    "summary, legend, caption, menu, dialog, search, optgroup, mtr, main aside, article aside"
)
_INLINE_TAGS = "span,a,b,i,em,strong,small,time,abbr,mark,code,font"
_DROPPED_BLOCKS = "aside, nav, header, footer, form, iframe, video, audio, select, textarea, input"
# Inline elements whose text resiliparse would drop.
_DROPPED_INLINE_ELEMENTS = "ruby, rt, time, p button, p label, td button, td label, li label"
_MAX_SPAN = 100  # The limit on a table cell's `colspan` and `rowspan`.
# resiliparse drops a text node of one such character as an icon, even a euro sign or a kanji.
_LONE_CHARACTER = re.compile(r">\s*[\u0800-\udfff\uf900-\U000effff](?=\s*(?:<|\Z))")
_WORD_JOINER = "\u2060"
_WORD = re.compile(r"[a-z]+")
_PSEUDO_CLASS = re.compile(r":(?:is|first-child|last-child|nth-child)(?:\([^)]*\))?")


class _Page:
    def __init__(self, html: str) -> None:
        self.tree: Any = HTMLTree.parse(html)
        self._words = set(_WORD.findall(html.lower()))

    def select(self, selector: str) -> list[Any]:
        """Return the matching elements, skipping selectors with a word that the HTML lacks."""
        alternatives = [
            alternative
            for alternative in selector.split(", ")
            if self._words.issuperset(_WORD.findall(_PSEUDO_CLASS.sub("", alternative.lower())))
        ]
        if not alternatives:
            return []
        # Slicing copies the live collection once. Iterating over it takes quadratic time.
        return list(self.tree.body.query_selector_all(", ".join(alternatives))[:])


def extract_text(html: str) -> tuple[str, str]:
    """Return the title and the main text."""
    page = _Page(_LONE_CHARACTER.sub(rf"\g<0>{_WORD_JOINER}", html))
    if (tree := page.tree).body:
        _apply_streamed_segments(page)
        _separate_adjacent_elements(page)
        _mark_inline_meaning(page)
        _number_lists(page)
        _fill_spanned_cells(page)
    # A page that is all links, such as an index, has no main content.
    text = extract_plain_text(tree, main_content=True) or extract_plain_text(tree, links=True)
    return (tree.title or "").replace(_WORD_JOINER, ""), text.replace(_WORD_JOINER, "")


def _apply_streamed_segments(page: _Page) -> None:
    """Move each hidden segment to its placeholder, as React's inline scripts would."""
    placeholders = {node["id"]: node for node in page.select("template[id*=':']")}
    for segment in page.select("[id*='S:']"):
        if not (match := re.fullmatch(r"(.*)S:([0-9a-f]+)", segment["id"])):
            continue
        boundary = placeholders.get(f"{match[1]}B:{match[2]}")
        if not (placeholder := boundary or placeholders.get(f"{match[1]}P:{match[2]}")):
            if segment.hasattr("hidden"):
                segment.delattr("hidden")
            continue
        if boundary:
            for node in _list_fallback_nodes(placeholder):
                node.parent.remove_child(node)
        if placeholder.parent:
            for child in segment.child_nodes[:]:
                placeholder.parent.insert_before(segment.remove_child(child), placeholder)


def _list_fallback_nodes(placeholder: Any) -> list[Any]:
    """Return the nodes up to the comment that closes the placeholder's Suspense boundary."""
    fallback_nodes: list[Any] = []
    depth, node = 1, placeholder
    while node := node.next:
        if node.type == NodeType.COMMENT:
            if node.html.startswith("<!--$"):
                depth += 1
            elif node.html == "<!--/$-->":
                depth -= 1
        if depth == 0:
            return fallback_nodes
        fallback_nodes.append(node)
    return []


def _separate_adjacent_elements(page: _Page) -> None:
    """Insert a space between adjacent links or spans, which a style sheet would separate."""
    tree = page.tree
    for node in page.select(":is(a,span,time) + :is(a,span,time)"):
        previous = node.prev
        if previous.type == NodeType.ELEMENT and node.parent.tag not in ("pre", "code"):
            left, right = previous.text, node.text
            # Some pages put each letter of a word in its own span, with the same class.
            is_letter = min(len(left), len(right)) == 1 and previous.class_name == node.class_name
            if left[-1:].isalnum() and right[:1].isalnum() and not is_letter:
                node.parent.insert_before(tree.create_text_node(" "), node)
    for node in page.select(_DROPPED_BLOCKS):
        node.parent.insert_before(tree.create_text_node(" "), node)


def _mark_inline_meaning(page: _Page) -> None:
    """Add text for markup that changes the meaning, such as superscripts and strikethrough."""
    tree = page.tree
    for node in page.select("rp, annotation, annotation-xml"):
        node.parent.remove_child(node)
    for node in page.select("sup, sub"):
        if text := node.text.strip():
            if node.tag == "sup" and text.isdigit() and not _is_followed_by_alphanumeric(node):
                _wrap_with_text(tree, node, "^", "")
            elif text[0] + text[-1] not in ("[]", "()"):
                _wrap_with_text(tree, node, "^(" if node.tag == "sup" else "_(", ")")
    for node in page.select("img[alt]"):
        _wrap_with_text(tree, node, " ", " ")
    for node in page.select("input[type=checkbox]"):
        _wrap_with_text(tree, node, "[x] " if node.hasattr("checked") else "[ ] ", "")
    for selector, prefix, suffix in _AFFIXES:
        for node in page.select(selector):
            if node.text.strip():
                _wrap_with_text(tree, node, prefix, suffix)
    # The main-content heuristics would drop a word of a sentence because of its class name.
    for node in page.select(f":is({_INLINE_TAGS}):is([class],[id],[aria-hidden])"):
        if any(
            sibling and sibling.type == NodeType.TEXT and sibling.text.strip()
            for sibling in (node.prev, node.next)
        ):
            for name in {"class", "id", "aria-hidden"}.intersection(node.attrs):
                node.delattr(name)
    for selector, tag in (_JOINED_BLOCKS, "div"), (_DROPPED_INLINE_ELEMENTS, "bdi"):
        for node in page.select(selector):
            if not node.hasattr("hidden") and (node.tag != "dialog" or node.hasattr("open")):
                _replace_tag(tree, node, tag)


def _is_followed_by_alphanumeric(node: Any) -> bool:
    return bool(node.next and node.next.text[:1].isalnum())


def _number_lists(page: _Page) -> None:
    """Write the item numbers as text, because resiliparse numbers every list from 1."""
    tree = page.tree
    ordered_lists = {
        node.parent: None
        for node in page.select("ol[start] > li, ol[reversed] > li, ol > li[value]")
    }
    for ordered_list in ordered_lists:
        items = [node for node in _list_child_elements(ordered_list) if node.tag == "li"]
        step = -1 if ordered_list.hasattr("reversed") else 1
        number = _get_integer(ordered_list, "start", len(items) if step < 0 else 1)
        for item in items:
            number = _get_integer(item, "value", number)
            _insert_first(item, tree.create_text_node(f"{number}. "))
            _replace_tag(tree, item, "div")
            number += step
        _replace_tag(tree, ordered_list, "div")


def _fill_spanned_cells(page: _Page) -> None:
    """Add an empty cell for each position that another cell spans, so that columns line up."""
    tree = page.tree
    sections = {node.parent.parent: None for node in page.select("tr > [colspan], tr > [rowspan]")}
    for section in sections:
        last_spanned_row: dict[int, int] = {}  # By column.
        for row_index, row in enumerate(_list_child_elements(section)):
            column = 0
            for cell in _list_child_elements(row):
                while last_spanned_row.get(column, -1) >= row_index:
                    row.insert_before(tree.create_element("td"), cell)
                    column += 1
                width, height = (
                    min(_get_integer(cell, name, 1), _MAX_SPAN) for name in ("colspan", "rowspan")
                )
                for spanned_column in range(column, column + width):
                    last_spanned_row[spanned_column] = row_index + max(1, height) - 1
                column += 1


def _list_child_elements(parent: Any) -> list[Any]:
    return [node for node in parent.child_nodes[:] if node.type == NodeType.ELEMENT]


def _get_integer(node: Any, attribute: str, default: int) -> int:
    value = node.getattr(attribute, "").strip()
    return int(value) if re.fullmatch(r"-?[0-9]{1,9}", value) else default


def _wrap_with_text(tree: Any, node: Any, prefix: str, suffix: str) -> None:
    if not node.first_child:  # A void element.
        node.parent.insert_before(tree.create_text_node(prefix), node)
        _insert_after(node, tree.create_text_node(suffix))
    else:
        _insert_first(node, tree.create_text_node(prefix))
        node.append_child(tree.create_text_node(suffix))


def _insert_first(parent: Any, node: Any) -> None:
    if parent.first_child:
        parent.insert_before(node, parent.first_child)
    else:
        parent.append_child(node)


def _insert_after(reference: Any, node: Any) -> None:
    if reference.next:
        reference.parent.insert_before(node, reference.next)
    else:
        reference.parent.append_child(node)


def _replace_tag(tree: Any, node: Any, tag: str) -> None:
    replacement = tree.create_element(tag)
    for child in node.child_nodes[:]:
        replacement.append_child(node.remove_child(child))
    node.parent.replace_child(replacement, node)
