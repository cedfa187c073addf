"""`pplflow score`: a few texts, token by token, with no store."""

import codecs
import json
import math
import sys
from bisect import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pplflow.cli.terminal import visible
from pplflow.config.choices import DTypeName, ProtocolName
from pplflow.config.errors import InputError

if TYPE_CHECKING:
    from rich.text import Text

    from pplflow.scoring.scorer import Score

# Blue to orange reads the same with every common colour blindness.
_LOSS_STEPS = (1, 3, 6, 10)
_LOSS_LABELS = ("under 1", "1-3", "3-6", "6-10", "over 10")
_LOSS_STYLES = (
    "black on #5fafd7",
    "black on #afd7ff",
    "black on #eeeeee",
    "black on #ffaf5f",
    "bold #ffffff on #af5f00",
)


def score(
    model: Annotated[str, typer.Option(help="A Hub name (or name@revision), or a folder.")],
    texts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEXT]...", help="With none, or with -, standard input is read."),
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="In place of the model's own.")] = None,
    protocol: Annotated[ProtocolName, typer.Option(help="How text is cut up.")] = "sliding",
    window: Annotated[int | None, typer.Option(help="Tokens in one forward pass.")] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens from window to window.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, mps or split.")] = "auto",
    dtype: Annotated[DTypeName | None, typer.Option(help="The model's precision.")] = None,
    temperature: Annotated[float, typer.Option(help="Divides the logits.")] = 1.0,
    start_token: Annotated[
        bool, typer.Option(help="Put BOS or EOS in front, so that the first token is scored too.")
    ] = True,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One array, an object per text.")] = False,
) -> None:
    """Show the loss of each token of a text, and its perplexity."""
    from pplflow.scoring.sources import check_exists

    check_exists(model)
    texts = [_standard_input() if text == "-" else text for text in texts or ["-"]]
    if not all(texts):
        raise InputError("There is no text to score. Give it as an argument or on standard input.")

    from pplflow.scoring.scorer import Scorer

    scorer = Scorer(
        model,
        tokenizer,
        protocol=protocol,
        window=window,
        stride=stride,
        device=device,
        dtype=dtype,
        temperature=temperature,
        start_token=start_token,
        trust_remote_code=trust_remote_code,
    )
    scores = scorer.score(texts)
    records = []
    for text, each in zip(texts, scores, strict=True):
        if not len(each.nll):
            raise InputError(
                f"{text!r:.40} is too short: these settings score none of its tokens. "
                "Give a longer text, or use the sliding protocol with a start token."
            )
        records.append(_record(text, each, scorer.token_bytes(each.token_ids)))
    if as_json:
        print(json.dumps(_finite(records)))
    else:
        _show(records)


def _standard_input() -> str:
    if sys.stdin.isatty():
        print("Type the text, then press Ctrl-D.", file=sys.stderr)
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"Byte {error.start} of standard input is not UTF-8. Convert the text with iconv."
        ) from None


def _record(text: str, score: "Score", pieces: list[bytes]) -> dict[str, Any]:
    # A character that spans several tokens shows in the one that completes it.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    mean = score.nll_sum / len(score.nll)
    return {
        "text": text,
        "tokens": len(score.nll),
        "bytes": score.bytes,
        "nll_sum": score.nll_sum,
        "nll": mean,
        "bits": mean / math.log(2),
        "ppl": score.ppl,
        "bpb": score.bpb,
        "altered": score.altered,
        "token_ids": score.token_ids.tolist(),
        "token_texts": [decoder.decode(piece) for piece in pieces],
        "token_nll": score.nll.tolist(),
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they are written as strings."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _show(records: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False, markup=False, soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    for record in records:
        for line in _lines(record, coloured):
            console.print(line)
        console.print(
            "{tokens} tokens   NLL {nll:.4f} nats, {bits:.4f} bits per token   "
            "perplexity {ppl:.2f}   {bpb:.4f} bits per byte".format_map(record),
            style="bold",
        )
        if record["altered"]:
            console.print("The tokenizer changed this text, which flatters its bits per byte.")
        console.print()
    if coloured:
        steps = zip(_LOSS_LABELS, _LOSS_STYLES, strict=True)
        console.print(Text.assemble("Loss in nats: ", *((f" {it} ", style) for it, style in steps)))


def _lines(record: dict[str, Any], coloured: bool) -> Iterator["Text"]:
    """The text with each token in its colour or, without colours, followed by its loss."""
    from rich.text import Text

    line, loss, pending = Text(), 0.0, False
    for token, nll in zip(record["token_texts"], record["token_nll"], strict=True):
        loss = loss + nll if pending else nll
        if pending := not token:  # the parts of one character are shown together
            continue
        if coloured:
            line.append(visible(token), _LOSS_STYLES[bisect(_LOSS_STEPS, loss)])
        else:
            line.append(f"{visible(token)}[{loss:.1f}]")
        if "\n" in token:
            yield line
            line = Text()
    if line:
        yield line
