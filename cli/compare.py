"""`pplflow compare`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pplflow.cli.options import StoreOption
from pplflow.cli.tables import print_table, to_json
from pplflow.cli.terminal import visible
from pplflow.config.locations import default_store

if TYPE_CHECKING:
    from pplflow.analysis.compare import Comparison
    from pplflow.analysis.explain import Explanation, Piece

_MARKED_NATS = 1.0
_LEGEND = {
    "no difference": "not significant once the number of rows is allowed for",
    "negligible": "under 0.1% of perplexity, about what differing hardware causes",
    "unjudged": "too few documents and tokens for an interval, or a broken baseline",
}


def compare(
    baseline: Annotated[str, Argument(help="A checkpoint's name in the store.")],
    candidate: Annotated[str, Argument(help="Another one.")],
    *,
    store: StoreOption = None,
    suite: Annotated[str | None, Option(help="Default: the largest that both have.")] = None,
    cluster_by: Annotated[
        str | None, Option(metavar="FIELD", help="Documents that share it are not independent.")
    ] = None,
    fail_above: Annotated[
        float | None,
        Option(metavar="PERCENT", help="Exit 3 if a slice is significantly more than this worse."),
    ] = None,
    explain: Annotated[int, Option(min=0, help="How many slices to show the cause for.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare two checkpoints slice by slice, and show why they differ."""
    from pplflow.analysis.compare import compare_checkpoints

    comparison = compare_checkpoints(
        store or default_store(),
        baseline,
        candidate,
        suite=suite,
        cluster_by=cluster_by,
        fail_above=fail_above,
        explained=explain,
    )
    exceeding = sum(row.exceeds for row in comparison.slices)
    if as_json:
        print(to_json(asdict(comparison)))
    else:
        _print_changes(comparison)
        for explanation in comparison.explanations:
            print("", *map(visible, _explanation_lines(explanation)), sep="\n")
        if fail_above is not None:
            print(f"\n{exceeding} of {len(comparison.slices)} significantly above {fail_above:g}%.")
    raise typer.Exit(3 if exceeding else 0)


def _print_changes(comparison: "Comparison") -> None:
    from pplflow.analysis.wording import change_text, level_text

    rows = [
        {
            "finding": f"{row.finding} (fails)" if row.exceeds else row.finding,
            "corpus": row.corpus,
            "language": row.language,
            "domain": row.domain,
            "metric": row.metric,
            "baseline": level_text(row.metric, row.baseline),
            "candidate": level_text(row.metric, row.candidate),
            "change": change_text(row.metric, row.change),
            "95% from": change_text(row.metric, row.low),
            "to": change_text(row.metric, row.high),
            "documents": f"{row.documents:,}",
            "worse": f"{row.share_worse:.0%}",
        }
        for row in comparison.slices
    ]
    title = f"{comparison.baseline} to {comparison.candidate} on {comparison.suite}"
    print_table(list(rows[0]), [list(row.values()) for row in rows], title)
    findings = {row.finding for row in comparison.slices}
    legend = [f"{name}: {meaning}." for name, meaning in _LEGEND.items() if name in findings]
    for line in (*legend, *comparison.notes):
        print(visible(line))


def _explanation_lines(found: "Explanation") -> list[str]:
    lines = [
        f"{found.slice}: {found.worse_documents:,} of {found.shared_documents:,} documents worse"
    ]
    carriers = {
        "documents": [f"{each.doc_id} {each.share:.0%}" for each in found.documents],
        "tokens": [f'"{each.token}" x{each.count} {each.share:.0%}' for each in found.token_types],
    }
    lines += [f"  share of the change, by {k}: {', '.join(v)}" for k, v in carriers.items() if v]
    if found.passages:
        lines.append(f"  worst passages, [marked] where a token lost {_MARKED_NATS:g} nat or more:")
    lines += [
        f"    {passage.change:+.1f} nats, {passage.doc_id} at {passage.position}: "
        + "".join(map(_marked, passage.pieces)).replace("][", "")
        for passage in found.passages
    ]
    return lines + ([f"  ({found.note})"] if found.note else [])


def _marked(piece: "Piece") -> str:
    if piece.after is None or piece.before is None or piece.after - piece.before < _MARKED_NATS:
        return piece.text
    return f"[{piece.text}]"
